//! Nodes with no guest: the real agent on a fake kernel, and the real pcie-cluster with a node's certificate.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use pcie_fake::{Device, FakeKernel, ROOT_VARIABLE};
use serde_json::{Value, json};

use crate::credentials::with_certificate;
use crate::expect::list;
use crate::lab::{self, Lab};
use crate::{daemon, wait};

pub(crate) const TAKES_POLICIES: &str = include_str!("../../../examples/cluster/config.toml");
/// Every simulated node, and nothing else, has it.
pub(crate) const LABEL: &str = "lab.test/simulated";
/// For pods and claims that no kubelet will ever end.
pub(crate) const NAMESPACE: &str = "kube-public";

pub(crate) fn policy(name: &str, spec: &Value) -> Value {
    json!({ "apiVersion": "pcie-agent.io/v1alpha1", "kind": "PciePolicy", "metadata": { "name": name }, "spec": spec })
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ended_already = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(crate) struct SimulatedNode {
    pub(crate) name: String,
    processes: Vec<(&'static str, Process)>,
    pub(crate) kernel: FakeKernel,
}

impl Lab {
    /// Starts the agent alone.
    pub(crate) fn simulate(&self, name: &str, devices: Vec<Device>, config: &str) -> Result<SimulatedNode> {
        let mut node =
            SimulatedNode { name: name.into(), processes: Vec::new(), kernel: FakeKernel::new(devices) };
        node.kernel.serve();
        node.kernel.write("etc/pcie-agent/config.toml", config);
        node.kernel.write("client.pem", &self.node_certificate(name)?);
        node.kernel.write("kubeconfig", &self.kubeconfig("127.0.0.1", &with_certificate("client.pem"))?);
        node.start("fake-agent")?;
        Ok(node)
    }

    pub(crate) fn register(&self, nodes: &[SimulatedNode]) -> Result<()> {
        let object = |node: &SimulatedNode| json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": node.name, "labels": { LABEL: "yes" } } });
        self.create_all(nodes.iter().map(object))
    }

    pub(crate) fn create_all(&self, objects: impl Iterator<Item = Value>) -> Result<()> {
        let all = json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects) });
        self.kubectl_with(&["create", "--validate=false", "--filename=-"], &all.to_string()).map(drop)
    }

    /// The lab runs no garbage collector.
    pub(crate) fn remove_simulated(&self) -> Result<()> {
        for path in [
            format!("/api/v1/namespaces/{NAMESPACE}/pods?gracePeriodSeconds=0"),
            format!("/apis/resource.k8s.io/v1/namespaces/{NAMESPACE}/resourceclaims"),
            "/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName!=lab".into(),
            "/apis/pcie-agent.io/v1alpha1/pciepolicies".into(),
            "/apis/pcie-agent.io/v1alpha1/pcienodes?fieldSelector=metadata.name!=lab".into(),
            format!("/api/v1/nodes?labelSelector={LABEL}"),
        ] {
            self.kubectl(&["delete", "--raw", &path])?;
        }
        Ok(())
    }

    /// Every request of a simulated node so far, as the API server's audit log has it.
    pub(crate) fn requests(&self) -> Result<Vec<Value>> {
        let log = fs::read_to_string(self.path("audit.log")).unwrap_or_default();
        Ok(log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
    }

    pub(crate) fn pcie_node(&self, node: &str) -> Result<Value> {
        Ok(self.get(&format!("/apis/pcie-agent.io/v1alpha1/pcienodes/{node}"))?["status"].take())
    }

    /// Waits until a node has seen the newest generation of a policy, and returns what it says of it.
    pub(crate) fn await_policy(&self, node: &str, policy: &str) -> Result<Value> {
        let object = self.get(&format!("/apis/pcie-agent.io/v1alpha1/pciepolicies/{policy}"))?;
        wait::until(|| {
            let status = self.pcie_node(node)?;
            let newest = |it: &&Value| {
                it["name"] == policy && it["observedGeneration"] == object["metadata"]["generation"]
            };
            list(&status["policies"])
                .iter()
                .find(newest)
                .cloned()
                .with_context(|| format!("{}", status["policies"]))
        })
    }

    /// As a client that does not ask for strict validation.
    pub(crate) fn apply_policy(&self, name: &str, spec: &Value) -> Result<()> {
        self.kubectl_with(&["apply", "--validate=false", "--filename=-"], &policy(name, spec).to_string())
            .map(drop)
    }
}

impl SimulatedNode {
    fn command(&self, program: &str) -> Result<Command> {
        let mut command = Command::new(lab::programs()?.join(program));
        command.arg("--socket").arg(self.kernel.path("run/pcie-agent/agent.sock"));
        Ok(command)
    }

    /// fake-agent, pcie-cluster or pcie-dra, in place of the one that runs.
    pub(crate) fn start(&mut self, program: &'static str) -> Result<()> {
        self.stop(program);
        let (mut command, path) = (self.command(program)?, |path| self.kernel.path(path));
        if program == "fake-agent" {
            command.env(ROOT_VARIABLE, path("")).arg("--config").arg(path("etc/pcie-agent/config.toml"));
            command.arg("--state-dir").arg(path("var/lib/pcie-agent"));
        } else {
            command.args(["--node", &self.name]).arg("--kubeconfig").arg(path("kubeconfig"));
        }
        if program == "pcie-dra" {
            command.arg("--kubelet-root").arg(path("var/lib/kubelet"));
        }
        let log = File::options().create(true).append(true).open(path("log"))?;
        let child = command
            .stdin(Stdio::null())
            .stderr(log)
            .spawn()
            .with_context(|| format!("cannot start {program}"))?;
        self.processes.push((program, Process(child)));
        Ok(())
    }

    pub(crate) fn stop(&mut self, program: &str) {
        self.processes.retain(|(name, _)| *name != program);
    }

    pub(crate) fn agentctl(&self, arguments: &[&str]) -> Result<String> {
        daemon::output(self.command("agentctl")?.args(arguments), "")
    }

    pub(crate) fn log(&self) -> String {
        self.kernel.read("log").unwrap_or_default()
    }

    /// A number from a file of /proc, summed over the clients of the API server.
    pub(crate) fn usage(&self, file: &str, key: &str) -> Result<u64> {
        let clients = self.processes.iter().filter(|(name, _)| *name != "fake-agent");
        let each = clients.map(|(_, Process(child))| {
            let text = fs::read_to_string(format!("/proc/{}/{file}", child.id()))?;
            let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
            Ok(value.with_context(|| format!("no {key}"))?.parse::<u64>()?)
        });
        each.sum()
    }
}
