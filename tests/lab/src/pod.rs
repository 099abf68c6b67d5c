//! Pods: unprivileged, and by default running the guest's tool to hold the devices that they get.

use anyhow::{Context, Result, ensure};
use pcie_lab::Report;
use serde_json::{Value, json};

use crate::expect::{list, mentions};
use crate::lab::Lab;
use crate::wait;

pub(crate) const TOOL: &str = "/usr/local/bin/pcie-lab-guest";

/// A pod with one container, `main`, which holds this many units of each resource.
pub(crate) fn manifest(name: &str, resources: &[(&str, usize)]) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "namespace": "default" },
        "spec": {
            "hostNetwork": true,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 5,
            "containers": [container("main", &[TOOL, "hold"], resources)],
            "volumes": [{ "name": "usr", "hostPath": { "path": "/usr" } }],
        },
    })
}

pub(crate) fn container(name: &str, command: &[&str], resources: &[(&str, usize)]) -> Value {
    json!({
        "name": name, "image": "lab.test/base:1", "imagePullPolicy": "Never", "command": command,
        "resources": { "limits": resources.iter().map(|&(name, count)| (name, count)).collect::<Value>() },
        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
        "volumeMounts": [{ "name": "usr", "mountPath": "/usr", "readOnly": true }],
    })
}

pub(crate) struct Pod<'a> {
    lab: &'a Lab,
    pub(crate) name: String,
    pub(crate) uid: String,
}

/// A pod whose `main` container has started and reported.
pub(crate) struct Running<'a> {
    pub(crate) pod: Pod<'a>,
    pub(crate) report: Report,
    pub(crate) pid: u32,
}

impl Lab {
    pub(crate) fn submit(&self, manifest: &Value) -> Result<Pod<'_>> {
        let metadata = &self.create(manifest)?["metadata"];
        let text = |key: &str| metadata[key].as_str().map(String::from).context("the pod has no identity");
        Ok(Pod { lab: self, name: text("name")?, uid: text("uid")? })
    }

    /// Runs a pod on one unit of a resource.
    pub(crate) fn run_pod(&self, name: &str, resource: &str) -> Result<Running<'_>> {
        self.submit(&manifest(name, &[(resource, 1)]))?.running()
    }
}

impl<'a> Pod<'a> {
    pub(crate) fn status(&self) -> Result<Value> {
        Ok(self.lab.get(&format!("/api/v1/namespaces/default/pods/{}", self.name))?["status"].take())
    }

    /// What every run of the `main` container has printed.
    pub(crate) fn log(&self) -> Result<String> {
        self.lab.sh(&format!("cat /var/log/pods/*_{}/main/*.log", self.uid))
    }

    /// Waits until `main` is running and has reported.
    pub(crate) fn running(self) -> Result<Running<'a>> {
        let name = self.name.clone();
        self.fate()?.with_context(|| format!("the kubelet has rejected the pod {name}"))
    }

    /// Waits until `main` is running and has reported, or the pod has failed for good.
    pub(crate) fn fate(self) -> Result<Option<Running<'a>>> {
        let found = wait::until(|| {
            let status = self.status()?;
            if status["phase"] == "Failed" {
                return Ok(None);
            }
            self.current_run(&status["containerStatuses"][0]).map(Some).with_context(|| self.name.clone())
        })?;
        Ok(found.map(|(report, pid)| Running { pod: self, report, pid }))
    }

    /// After a reboot the API server tells of the old container for a while, so the guest is asked too.
    fn current_run(&self, container: &Value) -> Result<(Report, u32)> {
        ensure!(container["state"]["running"].is_object(), "not running: {}", container["state"]);
        let id = container["containerID"].as_str().and_then(|id| id.rsplit('/').next()).context("no ID")?;
        let text = self.lab.sh(&format!(
            "read -r pid </sys/fs/cgroup/$(cd /sys/fs/cgroup; echo kubepods.slice/*/*/*{id}.scope)/cgroup.procs
             echo $pid; cat /var/log/pods/*_{}/main/{}.log",
            self.uid, container["restartCount"]
        ))?;
        let (pid, log) = text.split_once('\n').context("no report yet")?;
        let report = log.find('{').map(|start| &log[start..]).with_context(|| format!("it printed {log}"))?;
        Ok((serde_json::from_str(report)?, pid.parse()?))
    }

    /// Waits until the pod is in this phase, and returns its status.
    pub(crate) fn await_phase(&self, phase: &str) -> Result<Value> {
        let status = wait::until(|| {
            let status = self.status()?;
            ensure!([phase, "Failed"].iter().any(|end| status["phase"] == *end), "{} is {status}", self.name);
            Ok(status)
        })?;
        ensure!(
            status["phase"] == phase,
            "{} has failed: {status}\n{}",
            self.name,
            self.log().unwrap_or_default()
        );
        Ok(status)
    }

    /// Waits until an event of the pod holds `text`.
    pub(crate) fn await_event(&self, text: &str) -> Result<()> {
        wait::until(|| {
            let events =
                self.lab.get(&format!("/api/v1/events?fieldSelector=involvedObject.uid={}", self.uid))?;
            let messages: Vec<_> = list(&events["items"]).iter().map(|event| &event["message"]).collect();
            mentions(&format!("{messages:?}"), &[text])
        })
    }

    /// Deletes the pod and waits until its containers have ended.
    pub(crate) fn delete(&self) -> Result<()> {
        self.lab.kubectl(&["delete", "pod", &self.name, "--timeout=150s"]).map(drop)
    }
}

impl Running<'_> {
    /// The one device that it has open.
    pub(crate) fn device(&self) -> Result<&str> {
        ensure!(self.report.opened.len() == 1, "{} opened {:?}", self.pod.name, self.report.opened);
        Ok(&self.report.opened[0])
    }

    /// The same process still runs, with its devices open, and the kubelet has not given the pod up.
    pub(crate) fn undisturbed(&self) -> Result<()> {
        let Pod { lab, name, .. } = &self.pod;
        let files =
            lab.sh(&format!("ls -l /proc/{}/fd", self.pid)).with_context(|| format!("{name} ended"))?;
        ensure!(files.matches("[vfio-device]").count() == self.report.opened.len(), "{name} has {files}");
        let status = self.pod.status()?;
        ensure!(status["phase"] == "Running", "{name} is not running: {status}");
        Ok(())
    }
}
