//! What a rule asks of its units. Stored, because a pool outlives its rule until its last lease ends.

use std::fmt;
use std::time::Duration;

use pcie_vfio::Owner;
use serde::{Deserialize, Serialize};

use super::PoolName;

/// Whose a unit is. To change it, the unit must be taken away first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Home {
    Pool {
        name: PoolName,
        serve: Serve,
        host_driver: bool,
    },
    /// A `[[bind]]` rule has no name, and is known by its place in its file.
    Bind {
        place: String,
    },
}

impl Home {
    pub(crate) fn pool(&self) -> Option<(&PoolName, Serve)> {
        match self {
            Self::Pool { name, serve, .. } => Some((name, *serve)),
            Self::Bind { .. } => None,
        }
    }

    pub(crate) fn is_pool(&self, resource: &str, serve: Serve) -> bool {
        self.pool().is_some_and(|(name, own)| name.as_str() == resource && own == serve)
    }

    pub(crate) fn host_driver(&self) -> bool {
        matches!(self, Self::Pool { host_driver: true, .. })
    }

    /// Whether a unit can pass from one to the other as it is.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self == other || (self.pool().is_none() && other.pool().is_none())
    }

    pub(crate) fn key(&self) -> String {
        match self {
            Self::Pool { name, serve, host_driver } => {
                format!("{name} {} {}", serve.word(), if *host_driver { "host" } else { "vfio" })
            }
            Self::Bind { place } => format!("bind {place}"),
        }
    }
}

impl fmt::Display for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool { name, .. } => write!(f, "pool {name}"),
            Self::Bind { .. } => f.write_str("a [[bind]] rule"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) early: bool,
    pub(crate) owner: Option<Owner>,
    pub(crate) inject: Inject,
    pub(crate) nodes: Nodes,
    pub(crate) reset: ResetPolicy,
    pub(crate) prepare: Vec<String>,
    pub(crate) release: Vec<String>,
    pub(crate) hook_timeout: Duration,
    pub(crate) vhost_net: bool,
    pub(crate) rdma: bool,
    pub(crate) require_carrier: bool,
    pub(crate) topology: bool,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            early: false,
            owner: None,
            inject: Inject::Cdi,
            nodes: Nodes::Group,
            reset: ResetPolicy::Auto,
            prepare: Vec::new(),
            release: Vec::new(),
            hook_timeout: Duration::from_secs(20),
            vhost_net: false,
            rdma: false,
            require_carrier: false,
            topology: true,
        }
    }
}

/// An enum whose values have the same words in the config, the store and the output.
macro_rules! choice {
    ($name:ident { $($value:ident = $word:literal),* }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub(crate) enum $name {
            $(#[serde(rename = $word)] $value),*
        }

        impl $name {
            pub(crate) const WORDS: &[(&str, Self)] = &[$(($word, Self::$value)),*];
        }
    };
}

choice!(Serve { DevicePlugin = "device-plugin", Dra = "dra" });
choice!(Inject { Cdi = "cdi", Paths = "paths" });
choice!(Nodes { Group = "group", Iommufd = "iommufd", Both = "both" });
choice!(ResetPolicy { Auto = "auto", Required = "required", Never = "never" });
choice!(Resize { WhenFree = "when-free", NextBoot = "next-boot" });

impl Serve {
    pub(crate) fn word(self) -> &'static str {
        Self::WORDS[self as usize].0
    }
}

impl Inject {
    pub(crate) fn word(self) -> &'static str {
        Self::WORDS[self as usize].0
    }
}
