//! Asking the agent, over its socket and through agentctl.

use std::ffi::OsString;
use std::time::Duration;

use pcie_agent_api::{Client, Device, Empty, Holder, Problem, Query, ReleaseRequest, Status};
use pcie_fake::{wait_for, wait_until};

use super::{CONFIG, Node, STATE, assert_mentions};

/// What a run of agentctl gave.
#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) code: u8,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Output {
    /// Asserts the exit code, and gives all that was printed.
    #[track_caller]
    pub(crate) fn exits(self, code: u8) -> String {
        assert_eq!(self.code, code, "agentctl printed:\n{}{}", self.out, self.err);
        self.out + &self.err
    }
}

impl Node {
    pub(crate) fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut Client) -> Result<tonic::Response<T>, tonic::Status>,
    ) -> Result<T, tonic::Status> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let call = async {
            let client = pcie_agent_api::connect(&self.socket()).await;
            call(&mut client.map_err(|error| tonic::Status::unavailable(error.to_string()))?).await
        };
        let answer = runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), call).await });
        Ok(answer.map_err(|_| tonic::Status::deadline_exceeded("the agent does not answer"))??.into_inner())
    }

    #[track_caller]
    pub(crate) fn status(&self) -> Status {
        self.call(async |agent| agent.get_status(Empty {}).await).unwrap()
    }

    #[track_caller]
    pub(crate) fn devices(&self) -> Vec<Device> {
        self.call(async |agent| agent.list_devices(Query::default()).await).unwrap().devices
    }

    /// With an empty state if the agent does not list it.
    #[track_caller]
    pub(crate) fn device(&self, address: &str) -> Device {
        self.devices().into_iter().find(|device| device.address == address).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn holders(&self) -> Vec<Holder> {
        self.call(async |agent| agent.list_holders(Query::default()).await).unwrap().holders
    }

    /// The IDs of a pool's units.
    pub(crate) fn units(&self, pool: &str) -> Vec<String> {
        let ours = |device: &Device| {
            device.pool.as_deref() == Some(pool) && device.unit.as_ref() == Some(&device.address)
        };
        self.devices().into_iter().filter(ours).map(|device| device.address).collect()
    }

    /// Waits until the agent has no step left that waits for nobody, and has stored and published the result.
    #[track_caller]
    pub(crate) fn settle(&self) {
        wait_until("the agent's work to end", || {
            self.status().pending.iter().all(|step| step.waiting_for.is_some())
        });
        self.wait_stored();
    }

    /// A status does not wait for the disk. This call changes nothing, and is answered after all earlier commits.
    pub(crate) fn wait_stored(&self) {
        let nothing = ReleaseRequest { claim_uid: "no such claim".into() };
        let _also_if_unstored = self.call(async |agent| agent.release(nothing).await);
    }

    #[track_caller]
    pub(crate) fn wait_state(&self, address: &str, state: &str) -> Device {
        wait_for(&format!("{address} to be {state}"), || {
            Some(self.device(address)).filter(|device| device.state == state)
        })
    }

    /// Waits for a problem of this kind, and gives all its text.
    #[track_caller]
    pub(crate) fn problem(&self, kind: &str) -> String {
        let find = || self.status().problems.into_iter().find(|problem| problem.kind == kind);
        let Problem { summary, reason, help, .. } =
            wait_for(&format!("a problem of the kind {kind:?}"), find);
        format!("{summary}\n{reason}\n{help}")
    }

    /// Asserts that a problem of this kind shows in `status`, `check` and the metrics, and that `history` has
    /// this step. Both must give the reason.
    #[track_caller]
    pub(crate) fn assert_shown(&self, kind: &str, step: &str, reason: &str) {
        assert_mentions(&self.ctl("status").exits(0), &[kind, reason]);
        self.ctl("check").exits(1);
        assert_mentions(&self.ctl("metrics").exits(0), &[&format!("pcie_problems{{kind=\"{kind}\"}} 1")]);
        assert_mentions(&self.ctl("history").exits(0), &[step, reason]);
    }

    /// Waits until the kubelet has exactly these IDs as healthy.
    #[track_caller]
    pub(crate) fn wait_healthy(&self, pool: &str, ids: &[impl AsRef<str>]) {
        let ids: Vec<_> = ids.iter().map(AsRef::as_ref).collect();
        wait_until(&format!("the kubelet to have {ids:?} of {pool}"), || {
            self.kubelet.list(pool).is_some_and(|list| list.healthy() == ids)
        });
    }

    /// Runs agentctl with the words of `line`. What can read a host is given the made-up one.
    pub(crate) fn ctl(&self, line: &str) -> Output {
        const ONLINE: &str = "apply bind unbind vfs cordon uncordon reset probe forget give-back metrics";
        let mut args: Vec<OsString> =
            ["agentctl"].into_iter().chain(line.split(' ')).map(Into::into).collect();
        let mut paths = vec![("--socket", self.socket()), ("--config", self.kernel.path(CONFIG))];
        paths.push(("--state-dir", self.kernel.path(STATE)));
        if !ONLINE.split(' ').any(|command| args[1] == command) {
            paths.push(("--root", self.kernel.path("")));
        }
        args.extend(paths.into_iter().flat_map(|(flag, path)| [flag.into(), path.into()]));
        let (mut out, mut err) = (Vec::new(), Vec::new());
        let code = agentctl::run(args, &mut out, &mut err);
        Output { code, out: String::from_utf8(out).unwrap(), err: String::from_utf8(err).unwrap() }
    }

    #[track_caller]
    pub(crate) fn ctl_json(&self, line: &str) -> serde_json::Value {
        let output = self.ctl(&format!("{line} -o json"));
        serde_json::from_str(&output.out).unwrap_or_else(|error| panic!("{error} in {output:?}"))
    }

    /// Writes the main config file and runs `agentctl apply`, which must succeed.
    #[track_caller]
    pub(crate) fn apply(&self, config: &str) {
        self.configure(config);
        self.ctl("apply").exits(0);
    }
}
