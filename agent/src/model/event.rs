//! What `agentctl watch` and the journal show.

use derive_more::Display;

use super::{AdminState, JobError, Outcome, Process, Reason, RequestError, Step, Subject, Tenant, UnitId};

#[derive(Debug, Clone, PartialEq, Display, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Event {
    #[display("done: {_0}")]
    Done(Step),
    #[display("a new config is in force")]
    Config,
    #[display("{id} {} {tenant}", if *adopted { "is found to be held by" } else { "is leased to" })]
    Lease { id: UnitId, tenant: Tenant, adopted: bool },
    #[display("{_0} is released from {_1}")]
    Released(UnitId, Tenant),
    #[display("{_0} is healthy")]
    Healthy(UnitId),
    #[display("{_0} is unhealthy: {_1}")]
    Unhealthy(UnitId, Reason),
    #[display("{_1} has opened {_0}")]
    Opened(UnitId, Process),
    #[display("{_1} has closed {_0}")]
    Closed(UnitId, Process),
    #[display("{}", Outcome::Set { subject: *_0, state: *_1, changed: true })]
    Admin(Subject, AdminState),
    #[display("{_0} is quarantined: {_1}")]
    Quarantined(Subject, String),
    #[display("cannot {_0}: {}{_1}", if let JobError::InUse(at, _) = _1 { format!("{at}'s ") } else { String::new() })]
    Failed(Step, JobError),
    #[display("{_1} cannot start: {_2}")]
    #[strum(serialize = "failed")]
    StartFailed(UnitId, Tenant, RequestError),
}

/// An event as watchers get it.
#[derive(Debug, Clone)]
pub(crate) struct Occurrence {
    /// Seconds since 1970.
    pub(crate) at: u64,
    pub(crate) event: Event,
    /// Of its subject, which may be gone by the time that it is shown.
    pub(crate) parent: Option<Subject>,
}

impl Event {
    /// The protocol's word for it.
    pub(crate) fn kind(&self) -> String {
        match self {
            Self::Done(step) => step.action().to_string(),
            Self::Admin(_, AdminState::Cordoned) => "cordon".into(),
            Self::Admin(_, AdminState::InService) => "uncordon".into(),
            Self::Admin(_, AdminState::Forgotten) => "forget".into(),
            other => <&str>::from(other).into(),
        }
    }

    pub(crate) fn subject(&self) -> Option<Subject> {
        match self {
            Self::Config => None,
            Self::Done(step) | Self::Failed(step, _) => Some(step.subject),
            Self::Admin(subject, _) | Self::Quarantined(subject, _) => Some(*subject),
            Self::Lease { id, .. }
            | Self::Released(id, _)
            | Self::Healthy(id)
            | Self::Unhealthy(id, _)
            | Self::Opened(id, _)
            | Self::Closed(id, _)
            | Self::StartFailed(id, ..) => Some((*id).into()),
        }
    }

    /// Whether an `apply` during which it happens has changed something.
    pub(crate) fn is_change(&self) -> bool {
        matches!(self, Self::Config) || matches!(self, Self::Done(step) if step.is_from_config())
    }

    pub(crate) fn is_warning(&self) -> bool {
        matches!(self, Self::Failed(..) | Self::StartFailed(..) | Self::Quarantined(..))
            || matches!(self, Self::Unhealthy(_, why) if !why.was_asked_for())
    }
}
