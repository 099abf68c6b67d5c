//! Where answers come from: the running agent, or the host's files and the agent's saved state.

use itertools::Itertools;
use pcie_agent::offline::{Host, Names};
use pcie_agent_api::{Device, Empty, Holder, Plan, PlanRequest, Query, Status, Tenure};
use pcie_term::Terminal;

use crate::agent::{Agent, HUNG};
use crate::cli::Global;
use crate::error::{Error, Result};

pub(crate) enum Source {
    Live(Box<Agent>),
    Offline(Box<Host>),
}

impl Source {
    /// The agent, unless `--root` asks for files.
    pub(crate) fn open(global: &Global) -> Result<Self> {
        match (&global.root, &global.socket) {
            (Some(_), None) => Self::offline(global),
            _ => Ok(Self::Live(Agent::connect(global.socket())?.into())),
        }
    }

    /// The same, but where no agent answers, the files and the reason.
    pub(crate) fn any(global: &Global) -> Result<(Self, Option<Error>)> {
        let answering = Self::open(global).and_then(|source| match source {
            Self::Live(agent) => Ok(Self::Live(agent.answering(HUNG)?.into())),
            offline => Ok(offline),
        });
        match answering {
            Err(error) if global.root.is_none() || global.socket.is_some() => {
                Ok((Self::offline(global)?, Some(error)))
            }
            opened => Ok((opened?, None)),
        }
    }

    /// `any`, telling the user when the agent is not the one who answers.
    pub(crate) fn any_noted(global: &Global, term: &mut Terminal<'_>) -> Result<Self> {
        let (source, absence) = Self::any(global)?;
        if let Some(absence) = absence {
            term.note(&format!("{absence}; reading the host and the saved state instead"));
        }
        if !global.root().join("sys/bus/pci/devices").exists() {
            term.note(&format!(
                "{} has no sys/bus/pci/devices, so it is a host with no devices",
                global.root().display()
            ));
        }
        Ok(source)
    }

    fn offline(global: &Global) -> Result<Self> {
        Ok(Self::Offline(host(global)?.into()))
    }

    pub(crate) fn status(&self) -> Result<Status> {
        match self {
            Self::Live(agent) => agent.call(HUNG, async |client| client.get_status(Empty {}).await),
            Self::Offline(host) => Ok(host.status()),
        }
    }

    /// Without names.
    pub(crate) fn devices(&self, subject: &str) -> Result<Vec<Device>> {
        Ok(match self {
            Self::Live(agent) => agent.ask(async |it| it.list_devices(query(subject)).await)?.devices,
            Self::Offline(host) => host.devices(subject.trim())?,
        })
    }

    pub(crate) fn device(&self, subject: &str) -> Result<Device> {
        let devices = if subject.trim().is_empty() { Vec::new() } else { self.devices(subject)? };
        let error = Error::usage(format!("{subject:?} does not name one device"));
        devices
            .into_iter()
            .exactly_one()
            .or(Err(error.help("give a full address, as `agentctl list` shows them")))
    }

    pub(crate) fn holders(&self, subject: &str) -> Result<Vec<Holder>> {
        Ok(match self {
            Self::Live(agent) => agent.ask(async |it| it.list_holders(query(subject)).await)?.holders,
            Self::Offline(host) => host.holders(subject.trim())?,
        })
    }

    pub(crate) fn history(&self, subject: &str) -> Result<Vec<Tenure>> {
        Ok(match self {
            Self::Live(agent) => agent.ask(async |it| it.get_history(query(subject)).await)?.tenures,
            Self::Offline(host) => host.history(subject.trim())?,
        })
    }

    pub(crate) fn plan(&self, request: PlanRequest) -> Result<Plan> {
        Ok(match self {
            Self::Live(agent) => agent.ask(async |it| it.get_plan(request).await)?,
            Self::Offline(host) => host.plan(&request)?,
        })
    }
}

/// The host's files, or those under `--root`.
pub(crate) fn host(global: &Global) -> Result<Host> {
    if !global.root().is_dir() {
        return Err(Error::usage(format!("--root {} is not a folder", global.root().display()))
            .help("name the folder that holds the captured sys/; unpack an archive first, with `tar -xf`"));
    }
    Ok(Host::open(global.root(), &global.config(), &global.state_dir())?)
}

/// For what only a running agent can do.
pub(crate) fn agent(global: &Global) -> Result<Agent> {
    if global.root.is_some() {
        return Err(Error::usage("this command needs the running agent, and --root only reads files")
            .help("leave --root out; `plan` shows what a config would do to a captured tree"));
    }
    Agent::connect(global.socket())
}

/// Fills in the devices' names.
pub(crate) fn name(global: &Global, devices: &mut [Device]) -> Names {
    let names = Names::load(global.root());
    for device in devices {
        let slice = device.slice.as_ref().map(|slice| slice.name.as_ref().unwrap_or(&slice.id));
        device.name = slice.cloned().unwrap_or_else(|| names.name(&device.id));
    }
    names
}

fn query(subject: &str) -> Query {
    Query { subject: subject.trim().to_owned() }
}
