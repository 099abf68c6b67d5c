//! Names and times.

use std::ops::Add;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::{ArrayString, CapacityError};
use derive_more::{Display, From};
use pcie_vfio::{Address, Parent};
use serde::{Deserialize, Serialize};

/// The name by which the kubelet knows a unit. Only `device` knows what its text means. It has room for a UUID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
pub(crate) struct UnitId(ArrayString<36>);

impl UnitId {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for UnitId {
    type Err = CapacityError;

    fn from_str(text: &str) -> Result<Self, CapacityError> {
        text.parse().map(Self)
    }
}

/// The unit or the function that a step, a problem or an event is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, From)]
pub(crate) struct Subject(UnitId);

impl Subject {
    pub(crate) fn id(self) -> UnitId {
        self.0
    }
}

impl From<Address> for Subject {
    fn from(address: Address) -> Self {
        Self(address.to_string().parse().expect("an address has at most 36 characters"))
    }
}

impl From<&Parent> for Subject {
    fn from(parent: &Parent) -> Self {
        let mut name = ArrayString::new();
        let _cut_short = parent.to_string().chars().try_for_each(|c| name.try_push(c));
        Self(UnitId(name))
    }
}

/// A Kubernetes extended resource name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
pub(crate) struct PoolName(Arc<str>);

impl PoolName {
    /// The error says which of Kubernetes' rules the name breaks.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        let word = |text: &str, inner: &[char]| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.ends_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || inner.contains(&c))
        };
        let (domain, name) = text.split_once('/').ok_or("it has no domain")?;
        let lower_case = !domain.contains(|c: char| c.is_ascii_uppercase());
        if !lower_case || domain.len() > 244 || !domain.split('.').all(|label| word(label, &['-'])) {
            Err("its domain must be a lower-case DNS name of at most 244 characters")
        } else if domain.ends_with("kubernetes.io") || domain.starts_with("requests.") {
            Err("Kubernetes keeps that domain for itself")
        } else if name.len() > 63 || !word(name, &['-', '_', '.']) {
            Err("after the slash come at most 63 letters, digits and inner `-`, `_` or `.`")
        } else {
            Ok(Self(text.into()))
        }
    }

    /// For a rule whose units each get a name of their own. It shows in messages, and no kubelet is told it.
    pub(crate) fn unchecked(text: &str) -> Self {
        Self(text.into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BootId(pub(crate) Arc<str>);

/// Of a pod or a claim.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
pub(crate) struct Uid(pub(crate) String);

/// Nanoseconds on the host's monotonic clock, which the shim shares.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Moment(pub(crate) u64);

impl Moment {
    pub(crate) fn now() -> Self {
        Self(pcie_agent_api::now_ns())
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Where a rule is written.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
#[display("{}", policy.as_ref().map_or(format!("{}:{line}", file.display()), |name| format!("policy {name}")))]
pub(crate) struct Origin {
    pub(crate) file: Arc<Path>,
    pub(crate) line: u32,
    /// The PciePolicy that it is from.
    pub(crate) policy: Option<Arc<str>>,
}
