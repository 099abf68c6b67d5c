//! How a command ends.

use std::io;
use std::path::Path;

use pcie_agent_api::service::chain;
use tonic::Code;

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// Done, or already so.
    Done = 0,
    Failed = 1,
    /// Bad usage or a bad config.
    Usage = 2,
    Refused = 3,
    NoAgent = 4,
    /// Still waiting for a holder.
    Waiting = 5,
}

impl Exit {
    /// node-problem-detector's code for a check that could not be made.
    pub(crate) const UNKNOWN: Self = Self::Usage;
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub(crate) exit: Exit,
    /// What went wrong; further lines say why.
    pub(crate) message: String,
    pub(crate) help: Option<String>,
}

impl Error {
    pub(crate) fn new(exit: Exit, message: impl Into<String>) -> Self {
        Self { exit, message: message.into(), help: None }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(Exit::Usage, message)
    }

    pub(crate) fn refused(message: impl Into<String>) -> Self {
        Self::new(Exit::Refused, message)
    }

    pub(crate) fn file(action: &str, path: &Path, cause: &io::Error) -> Self {
        let message = format!("cannot {action} {}: {cause}", path.display());
        match cause.kind() {
            io::ErrorKind::PermissionDenied => Self::refused(message).help("run it as root"),
            io::ErrorKind::NotFound | io::ErrorKind::IsADirectory => Self::usage(message),
            _ => Self::new(Exit::Failed, message),
        }
    }

    pub(crate) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Says where in an input it happened.
    pub(crate) fn within(self, place: &str) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        // A status that the agent sent has no source; one that the transport made up has.
        if let Some(cause) = std::error::Error::source(&status) {
            return Self::new(Exit::NoAgent, format!("lost the agent: {}", chain(cause)))
                .help("see `systemctl status pcie-agent`; once it runs, it finishes what it began");
        }
        let exit = match status.code() {
            Code::InvalidArgument | Code::NotFound => Exit::Usage,
            Code::FailedPrecondition | Code::PermissionDenied | Code::ResourceExhausted => Exit::Refused,
            Code::OutOfRange => Exit::Refused,
            Code::Unavailable => Exit::NoAgent,
            _ => Exit::Failed,
        };
        Self::new(exit, status.message())
    }
}
