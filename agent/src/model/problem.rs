//! What `status` and `check` report: what is wrong, why, and what to do next.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use derive_more::Display;
use pcie_vfio::{Address, Content, LinkType, PcieLink};
use strum::EnumMessage;

use super::*;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Problem {
    pub(crate) issue: Issue,
    pub(crate) subject: Option<Subject>,
    pub(crate) rule: Option<Origin>,
}

/// Its `Display` is the reason, and its `message` the help. A `String` in here is the system's error, or a part of
/// the config as it was written.
#[derive(Debug, Clone, PartialEq, Display, EnumMessage)]
pub(crate) enum Issue {
    #[display("{}", _0.located())]
    Config(ConfigError),
    #[display("it could mean {}", list(_1))]
    #[strum(message = "write it with its domain")]
    AmbiguousAddress(String, Vec<Address>),
    #[display("no device that it could apply to has {}", selectors.join("; nor "))]
    #[strum(message = "compare it with `agentctl list`; a rule for other hosts can stay")]
    NoMatch {
        selectors: Vec<String>,
        hint: Option<Hint>,
    },
    #[display("no device has {}", some_of(_0))]
    #[strum(message = "compare it with `agentctl list`; a value for other hosts can stay")]
    ExcludesNothing(Vec<String>),
    #[display("the last VF that it could match has index {_1}")]
    #[strum(message = "shorten the range, or raise `vfs`")]
    BeyondLastVf(String, u16),
    #[display("{} want {}", list(_0.iter().map(|(rule, at)| format!("{rule} ({at})"))), list(_1))]
    #[strum(
        message = "narrow one `match`, or add an `exclude`; a second function of a pool's cards needs `companion_of`; until then it stays as it is"
    )]
    Conflict(Vec<(Assignment, Origin)>, Vec<Address>),
    #[display("the rules at {} name it", list(_0))]
    #[strum(message = "narrow one `match`; until then it stays as it is")]
    SriovConflict(Vec<Origin>),
    #[display("it can have at most {max}")]
    #[strum(message = "lower `vfs`, write vfs = \"max\", or raise the limit in the card's firmware")]
    TooManyVfs {
        wanted: u16,
        max: u16,
    },
    #[display("/etc/machine-id is missing or empty")]
    #[strum(message = "run `systemd-machine-id-setup`, or list the addresses")]
    NoMachineId,
    #[display("its link type is {_1}")]
    #[strum(
        message = "Ethernet VFs take `mac`, and InfiniBand VFs `guid`; until then that key is passed over"
    )]
    WrongLinkType(&'static str, LinkType),
    #[display("their PF {}", if *state == PortState::Down { "is down" } else { "has no carrier" })]
    NoLink {
        vfs: Vec<Address>,
        state: PortState,
    },
    #[display("with noiommu = true, their holders can read and write all of the host's memory")]
    #[strum(message = "give them only to pods that you would trust as root")]
    NoIsolation(Vec<UnitId>),
    #[display("{}", match &known[..] {
        [] => "it shows no types; its vGPU driver may be missing, or still starting".into(),
        known => format!("its types are {}", printable(&list(known))),
    })]
    #[strum(message = "`agentctl show` lists a parent's types; until then the pool's slices on it stay")]
    UnknownSliceType {
        wanted: String,
        known: Vec<String>,
    },
    #[display("it has room for {fit}")]
    #[strum(
        message = "lower `count`, or remove other slices; some cards take only one size of slice at a time"
    )]
    NoRoom {
        wanted: String,
        fit: usize,
    },
    #[display(
        "it has no function reset, and no bus reset that affects it alone; or it is a slice that the agent did not make"
    )]
    #[strum(
        message = "what one holder leaves in it may reach the next; reset = \"required\" would withhold it, and \"never\" ends this notice"
    )]
    NeverReset(Vec<UnitId>),
    #[display("the link above {} has trained to x{}, and both of its ends allow x{}", _0.below, _0.width, _0.max_width)]
    #[strum(message = "reseat the card, and check its riser and the slot's bifurcation")]
    NarrowLink(PcieLink),
    #[display("some of its attributes in sysfs cannot be read")]
    #[strum(message = "see `journalctl -k`")]
    UnreadableFunction,
    #[strum(message = "check that sysfs is mounted; until then the agent goes by what it saw last")]
    UnreadableBus(String),
    Refused(Refusal),
    #[display("{}", printable(&list(_0.iter().map(|(disk, content)| format!("{disk} holds {content}")))))]
    #[strum(message = "if that is not meant, `exclude` it")]
    HasData(Vec<(String, Content)>),
    #[display("its pool has wipe = \"{_1}\"; what is on it now stays until the first holder has gone")]
    #[strum(message = "if that is not meant, `exclude` it or remove the key")]
    WillErase(Option<String>, Wipe),
    #[display("only a unit on VFIO can be erased")]
    NotErased(Option<Tenant>),
    #[display("{error}")]
    #[strum(message = "see `journalctl -k` for the driver's reason, fix it, and run `agentctl apply`")]
    Failed {
        step: Box<Step>,
        error: JobError,
        retries: bool,
    },
    #[display("{_0}{}", _1.as_ref().map(|holders| format!("; it is held by {holders}")).unwrap_or_default())]
    #[strum(message = "end whatever has the device open; the agent then carries on by itself")]
    Stuck(Reason, Option<String>),
    Quarantined(String),
    #[display("{_0}")]
    #[strum(message = "it is offered again once the cause has gone; `journalctl -k` may say more")]
    Unhealthy(Reason, Vec<Holder>),
    #[display("{_0}")]
    Changed(Reason, Vec<Holder>),
    #[display("{_2}")]
    #[strum(message = "start it anew; `agentctl apply` clears this notice")]
    LostLease(UnitId, Tenant, Reason),
    #[display("{_1}")]
    #[strum(message = "the kubelet tries again until the cause has gone, or the pod is deleted")]
    CannotStart(Tenant, RequestError),
    #[display("it waits for {_1}")]
    #[strum(message = "end what it waits for")]
    CannotClean(Tenant, Wait),
    #[display(
        "only its host driver can tell it from another of its model, so that binds it first at each boot"
    )]
    #[strum(message = "remove the key for it")]
    NotEarly,
    #[display("{}: {_2}", printable(_1))]
    #[strum(message = "install it there and make it executable; until then the hook fails each time")]
    HookMissing(HookKind, String, String),
    #[display("{why}")]
    #[strum(message = "see the journal of pcie-shim or pcie-dra")]
    NotServed {
        pool: String,
        why: String,
    },
    #[display("{_1}")]
    #[strum(message = "make room there or fix the folder; the agent keeps trying")]
    Unwritable(PathBuf, String),
    #[display("{error}; {}", match (fallback_works, fallback.display()) {
        (true, fallback) => format!("records go to {fallback}, which a reboot empties"),
        (false, fallback) => format!("nor to {fallback}, so no container starts and nothing is taken"),
    })]
    #[strum(message = "make room there; the agent returns to it by itself")]
    StoreUnwritable {
        folder: PathBuf,
        error: String,
        fallback: PathBuf,
        fallback_works: bool,
    },
    #[display("the database {fault}{}", match copy_works {
        true => "; it has been rebuilt from state.json, and every free unit is reset before its next holder",
        false => ", and its copy is of no use either; devices on VFIO stay there and holders are found again",
    })]
    StoreDamaged {
        folder: PathBuf,
        fault: StoreFault,
        copy_works: bool,
    },
    #[strum(message = "run this as root, or start the agent")]
    StoreUnreadable(String),
    #[strum(
        message = "allow AF_NETLINK and inotify; until then changes are found by the periodic scan alone"
    )]
    NoEvents(String),
    #[display("{_1}")]
    #[strum(message = "choose another address under [metrics], or stop what listens there")]
    NoMetrics(SocketAddr, String),
}

/// A likely cause of a rule that matches nothing.
#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum Hint {
    #[display("did you mean the interface {}?", printable(_0))]
    SimilarInterface(String),
    #[display("{_0} has no VFs; add a [[sriov]] rule that makes some")]
    NoVfs(Address),
}

#[derive(Debug, Clone, PartialEq, Display)]
pub(crate) enum StoreFault {
    #[display("could not be read ({_0})")]
    Unreadable(String),
    #[display("had lost commits")]
    Behind,
    #[display("was missing")]
    Missing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum ProblemKind {
    Config,
    NoMatch,
    Conflict,
    Refused,
    Host,
    Failed,
    Stuck,
    Quarantined,
    Unhealthy,
    Blocked,
    Changed,
    Store,
    Kubelet,
    Notice,
}

impl Issue {
    pub(crate) fn at(self, subject: impl Into<Subject>) -> Problem {
        Problem { issue: self, subject: Some(subject.into()), rule: None }
    }

    /// A problem of the node as a whole.
    pub(crate) fn general(self) -> Problem {
        Problem { issue: self, subject: None, rule: None }
    }
}

impl Origin {
    /// That this rule does not get what it wants.
    pub(crate) fn refuses(&self, subject: impl Into<Subject>, why: Refusal) -> Problem {
        Issue::Refused(why).at(subject).of(Some(self))
    }
}

impl From<ConfigError> for Problem {
    fn from(error: ConfigError) -> Self {
        let origin = error.line.map(|line| Origin { file: error.file.as_path().into(), line, policy: None });
        Issue::Config(error).general().of(origin.as_ref())
    }
}

impl Problem {
    pub(crate) fn of(self, rule: Option<&Origin>) -> Self {
        Self { rule: rule.cloned(), ..self }
    }

    /// The step that it keeps from being done, if it is a lack of room for slices or of their type.
    pub(crate) fn slices_to_make(&self) -> Option<Step> {
        let (Issue::NoRoom { wanted, .. } | Issue::UnknownSliceType { wanted, .. }) = &self.issue else {
            return None;
        };
        Some(Step::new(self.subject?, StepKind::MakeSlices(wanted.clone())))
    }

    pub(crate) fn kind(&self) -> ProblemKind {
        use {Issue::*, Refusal as R};
        match self.issue {
            Config(_) => ProblemKind::Config,
            NoMatch { .. } | ExcludesNothing(_) | BeyondLastVf(..) | UnknownSliceType { .. } => {
                ProblemKind::NoMatch
            }
            Conflict(..)
            | SriovConflict(_)
            | Refused(R::GetsVfs(_) | R::GetsSlices(_) | R::ForcedForRoot(_)) => ProblemKind::Conflict,
            TooManyVfs { .. } | NoMachineId | WrongLinkType(..) | UnreadableFunction | UnreadableBus(_) => {
                ProblemKind::Host
            }
            Refused(R::ModuleMissing(_) | R::NoIommu | R::NoIommuModeOff | R::DirectRegion(_)) => {
                ProblemKind::Host
            }
            Refused(R::NoHostDriver | R::FoundOnVfio(_)) | NoRoom { .. } => ProblemKind::Host,
            NeverReset(_) | NarrowLink(_) | WillErase(..) | HookMissing(..) => ProblemKind::Notice,
            Refused(_) | AmbiguousAddress(..) => ProblemKind::Refused,
            Failed { .. } | Unwritable(..) | NoMetrics(..) => ProblemKind::Failed,
            Stuck(..) => ProblemKind::Stuck,
            Quarantined(_) | NotErased(_) => ProblemKind::Quarantined,
            Unhealthy(..) => ProblemKind::Unhealthy,
            Changed(..) => ProblemKind::Changed,
            CannotStart(..) | CannotClean(..) => ProblemKind::Blocked,
            NotServed { .. } => ProblemKind::Kubelet,
            StoreUnwritable { .. } | StoreDamaged { .. } | StoreUnreadable(_) => ProblemKind::Store,
            HasData(_) | LostLease(..) | NotEarly | NoEvents(_) | NoLink { .. } | NoIsolation(_) => {
                ProblemKind::Notice
            }
        }
    }

    pub(crate) fn summary(&self) -> String {
        use Issue::*;
        let it = list(self.subject);
        let held = |by: &[Holder]| {
            if by.is_empty() { String::new() } else { format!(", and {} holds it", list(by)) }
        };
        match &self.issue {
            Config(_) => {
                "the config was wrong when it was last loaded, so the last good one stays in force".into()
            }
            AmbiguousAddress(pattern, _) => format!("the address {pattern} is ambiguous"),
            NoMatch { .. } => "a rule matches nothing on this host".into(),
            ExcludesNothing(_) => {
                "a pool that erases its drives has an `exclude` that matches nothing".into()
            }
            BeyondLastVf(test, _) => format!("{test} is out of range"),
            Conflict(..) => format!("more than one rule wants {it}"),
            SriovConflict(_) => format!("more than one [[sriov]] rule wants {it}"),
            TooManyVfs { wanted, .. } => format!("cannot make {wanted} VFs on {it}"),
            NoMachineId => format!("cannot give the VFs of {it} stable addresses"),
            WrongLinkType(key, _) => format!("the VFs of {it} can have no `{key}`"),
            NoLink { vfs, .. } => format!("the VFs of {it} have no link: {}", some_of(vfs)),
            NoIsolation(units) => format!("no IOMMU confines {}", some_of(units)),
            UnknownSliceType { wanted, .. } => format!("{it} has no slices of the type {wanted:?}"),
            NoRoom { wanted, .. } => format!("{it} has too little room for slices of the type {wanted:?}"),
            NeverReset(units) => format!("no full reset comes between the holders of {}", some_of(units)),
            NarrowLink(_) => format!("{it} has fewer PCIe lanes than it could"),
            UnreadableFunction => format!("no rule can match {it}"),
            UnreadableBus(_) => "cannot list the PCI devices".into(),
            Refused(Refusal::NoHostDriver | Refusal::FoundOnVfio(_)) => format!("cannot offer {it}"),
            Refused(_) => format!("cannot take {it}"),
            HasData(_) => format!("{it} has data on it, which its holder could read and overwrite"),
            WillErase(serial, _) => {
                let serial =
                    serial.as_ref().map(|serial| format!(" ({})", printable(serial))).unwrap_or_default();
                format!("all data on {it}{serial} will be erased after each holder")
            }
            NotErased(tenant) => {
                format!(
                    "{it} may still hold the data of {}",
                    tenant.as_ref().map_or("a holder".into(), Tenant::to_string)
                )
            }
            Failed { step, .. } => format!("cannot {step}"),
            Stuck(..) => format!("{it} is stuck"),
            Quarantined(_) => format!("{it} is quarantined"),
            Unhealthy(_, holders) => format!("{it} is unhealthy{}", held(holders)),
            Changed(_, holders) => format!("{it} is not what it was{}", held(holders)),
            LostLease(id, tenant, _) => format!("{tenant} lost {id}"),
            CannotStart(tenant, _) => format!("{tenant} cannot start"),
            CannotClean(tenant, _) => format!("{it} cannot be cleaned after {tenant}"),
            HookMissing(hook, ..) => format!("the program of a `{hook}` hook cannot be run"),
            NotEarly => format!("`early` does not apply to {it}"),
            NotServed { pool, .. } => format!("{pool} is not served in full"),
            Unwritable(folder, _) | StoreUnwritable { folder, .. } => {
                format!("cannot write to {}", folder.display())
            }
            StoreDamaged { .. } => "the store was damaged".into(),
            StoreUnreadable(_) => "the agent's records cannot be read, so holders are not shown".into(),
            NoEvents(_) => "the agent gets no events from the kernel".into(),
            NoMetrics(address, _) => format!("cannot serve metrics on {address}"),
        }
    }

    pub(crate) fn reason(&self) -> String {
        self.issue.to_string()
    }

    pub(crate) fn help(&self) -> String {
        use Issue::*;
        let it = list(self.subject);
        match &self.issue {
            Config(error) => error.help.clone(),
            Refused(refusal) => refusal.help(),
            NoMatch { hint: Some(hint), .. } => hint.to_string(),
            NoLink { state: PortState::Down, .. } => {
                "bring it up, or name it in a [[sriov]] rule without pf = { up = false }".into()
            }
            NoLink { .. } => {
                "check its cable and its switch port; `require_carrier` would withhold them".into()
            }
            Quarantined(_) => format!("check the device, then run `agentctl uncordon {it}`"),
            NotErased(_) => {
                format!(
                    "put it in a pool and run `agentctl uncordon {it}`, or keep the data with `uncordon --skip`"
                )
            }
            Changed(..) => format!("put the hardware back, or delete its pod and run `agentctl forget {it}`"),
            StoreDamaged { folder, .. } => {
                format!(
                    "check the disk, then run `agentctl apply`; the damaged files are kept in {}",
                    folder.display()
                )
            }
            Failed { retries: true, .. } => {
                "see `journalctl -k` for the driver's reason; the agent will try again".into()
            }
            other => other.get_message().unwrap_or_default().into(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  {}\n  help: {}", self.summary(), self.reason().replace('\n', "\n  "), self.help())
    }
}
