//! The commands and their options. The comments here are the `--help` text and the man pages.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use pcie_term::Output;

const AFTER_HELP: &str = "\
DEV is a PCI address, an interface name, a serial or a mediated device's UUID.
POD is NAME, NAMESPACE/NAME or a UID.

Exit codes: 0 done or already so, 1 failed, 2 bad usage or config, 3 refused, 4 no agent,
5 still waiting for a holder.";

/// Show and change the PCIe devices of this node
#[derive(Parser)]
#[command(name = "agentctl", version, after_help = AFTER_HELP)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options", next_display_order = 100)]
pub(crate) struct Global {
    /// Output format
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub(crate) output: Output,
    /// The agent's socket [default: /run/pcie-agent/agent.sock]
    #[arg(long, global = true, value_name = "PATH")]
    pub(crate) socket: Option<PathBuf>,
    /// The main config file [default: the agent's, or /etc/pcie-agent/config.toml]
    #[arg(long, global = true, value_name = "PATH")]
    pub(crate) config: Option<PathBuf>,
    /// The agent's state, read when it is not running [default: /var/lib/pcie-agent]
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath)]
    state_dir: Option<PathBuf>,
    /// Read a captured tree instead of this host; changes nothing
    #[arg(long, global = true, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub(crate) root: Option<PathBuf>,
}

impl Global {
    pub(crate) fn root(&self) -> &Path {
        self.root.as_deref().unwrap_or(Path::new("/"))
    }

    pub(crate) fn socket(&self) -> &Path {
        self.socket.as_deref().unwrap_or(Path::new(pcie_agent_api::DEFAULT_SOCKET))
    }

    pub(crate) fn config(&self) -> PathBuf {
        self.config.clone().unwrap_or_else(|| self.root().join("etc/pcie-agent/config.toml"))
    }

    pub(crate) fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| self.root().join("var/lib/pcie-agent"))
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show pools, kubelet registration, pending work and problems
    Status,
    /// List devices
    List(Filter),
    /// Show the PCIe topology, with IOMMU groups and NUMA nodes
    Tree,
    /// Show one device, and why it is or is not in a pool
    Show {
        /// A PCI address, an interface name or a serial
        #[arg(value_name = "DEV")]
        device: String,
    },
    /// Show who holds what now
    Who {
        /// Only this pod, device or pool
        #[arg(value_name = "POD|DEV")]
        subject: Option<String>,
    },
    /// Show who held what when
    History {
        /// Only this pod, device or pool
        #[arg(value_name = "POD|DEV")]
        subject: Option<String>,
    },
    /// Show what `apply` would change, and whom it would wait for
    Plan {
        /// Stands in for the main config file; `-` is standard input
        file: Option<PathBuf>,
        /// FILE stands in for this drop-in of conf.d instead
        #[arg(long = "as", value_name = "NAME", requires = "file")]
        drop_in: Option<String>,
    },
    /// Reload the config, show progress and wait
    Apply(Wait),
    /// Put a device on VFIO, now and at every boot
    ///
    /// Adds a [[bind]] rule to conf.d/agentctl.toml, then applies. The device is not offered to
    /// Kubernetes: that takes a [[pool]] rule. A device that another file governs is refused.
    Bind(Bind),
    /// Give a device that `bind` took back to its driver
    Unbind {
        /// A PCI address, an interface name or a serial
        #[arg(value_name = "DEV")]
        device: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Set the number of VFs of a PF, now and at every boot
    ///
    /// Writes a [[sriov]] rule to conf.d/agentctl.toml, then applies. A PF that another file
    /// governs is refused.
    Vfs(Vfs),
    /// Take a device out of service once it is free
    ///
    /// With a pool's name for DEV, each unit that the pool has now.
    Cordon(Target),
    /// Put a device back in service, and run again what put it in quarantine
    ///
    /// Waits up to a minute for a `release` hook or a reset, and exits with 1 if that fails again.
    /// With a pool's name for DEV, it lifts the cordons of its units, and no quarantine.
    Uncordon {
        #[command(flatten)]
        target: Target,
        /// Give up the step that failed; the next holder may find what the last one left
        #[arg(long)]
        skip: bool,
    },
    /// Reset an idle unit
    Reset(Target),
    /// Open an idle unit as a VMM would, and map its BARs and some DMA
    Probe(Target),
    /// Drop what is remembered of a device: old hardware, or a lease of unknown state
    Forget(Target),
    /// Return every idle device as it was found, before an uninstall
    GiveBack(Wait),
    /// Check the host's set-up, with the fix for each finding
    ///
    /// Exits with 1 if a check fails; warnings alone give 0.
    Doctor,
    /// Check config files, with no host, agent or root
    ///
    /// The files count as one config: give a node's main file and its drop-ins, or their folder. Exits with 0 or 2.
    Validate {
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
    },
    /// Save this node in an archive that `--root` can read elsewhere
    ///
    /// It has the devices, the config, the state, the journal and versions. It has no credentials: the
    /// arguments and output of hooks, comments and mount options are left out.
    Capture {
        #[arg(value_name = "FILE.tar.gz")]
        file: PathBuf,
    },
    /// Print one line for node-problem-detector; exit 0 (fine), 1 (problem) or 2 (unknown)
    Check,
    /// Print the config that does what another tool's did
    ///
    /// What cannot be carried over is named on standard error, and in comments.
    Import(Import),
    /// Print events as they happen
    Watch,
    /// Print the metrics that Prometheus would scrape
    Metrics,
    /// Print a completion script
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    #[command(hide = true)]
    Man { dir: PathBuf },
}

#[derive(Args)]
pub(crate) struct Filter {
    /// Only the devices of this pool
    #[arg(long, value_name = "NAME")]
    pub(crate) pool: Option<String>,
    /// Bridges too; JSON always has them
    #[arg(short, long)]
    pub(crate) all: bool,
}

#[derive(Args)]
pub(crate) struct Wait {
    /// How long to wait, such as 30s or 5m; the agent carries on afterwards
    #[arg(long, value_name = "T", default_value = "60s", value_parser = duration)]
    pub(crate) timeout: Duration,
    /// Print every step and event, not one line for each PF or pool
    #[arg(short, long)]
    pub(crate) verbose: bool,
    /// Show what would happen, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
pub(crate) struct Target {
    /// A PCI address, an interface name or a serial
    #[arg(value_name = "DEV")]
    pub(crate) device: String,
    /// Show what would happen, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
pub(crate) struct Bind {
    /// A PCI address, an interface name or a serial
    #[arg(value_name = "DEV")]
    pub(crate) device: String,
    /// Take the other devices of its IOMMU group too
    #[arg(long)]
    pub(crate) whole_group: bool,
    /// Take it although the host uses it
    #[arg(long)]
    pub(crate) force: bool,
    /// Keep the host's driver off it at boot
    #[arg(long)]
    pub(crate) early: bool,
    /// The owner of its device nodes
    #[arg(long, value_name = "UID:GID")]
    pub(crate) owner: Option<String>,
    #[command(flatten)]
    pub(crate) wait: Wait,
}

#[derive(Args)]
pub(crate) struct Vfs {
    /// A PCI address, an interface name or a serial
    #[arg(value_name = "PF")]
    pub(crate) device: String,
    /// A number, `max`, or `unset` to drop the rule and return to the count that was found
    #[arg(value_name = "N", value_parser = count)]
    pub(crate) count: Count,
    /// When to change the count [default: next-boot on a PF that the host uses, else when-free]
    #[arg(long, value_name = "WHEN", value_parser = ["when-free", "next-boot"])]
    pub(crate) resize: Option<String>,
    #[command(flatten)]
    pub(crate) wait: Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Count {
    Exactly(u16),
    Max,
    Unset,
}

#[derive(Args)]
pub(crate) struct Import {
    /// The tool that the file is for
    pub(crate) format: Format,
    /// Its file, or driverctl's or mdevctl's folder; `-` is standard input
    pub(crate) path: PathBuf,
    /// The resource prefix that the file lacks, such as intel.com or openshift.io
    #[arg(long)]
    pub(crate) prefix: Option<String>,
    /// Print PciePolicy objects in place of TOML
    #[arg(long)]
    pub(crate) as_policy: bool,
    /// With sriov-policy and kubevirt: only what is for a node with these labels. With --as-policy: its nodes
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = label)]
    pub(crate) node_labels: Option<Vec<(String, String)>>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Format {
    /// sriov-network-device-plugin's config.json, or its ConfigMap
    SriovDp,
    /// SriovNetworkNodePolicy resources
    SriovPolicy,
    /// A KubeVirt or HyperConverged resource
    Kubevirt,
    /// /etc/driverctl.d
    Driverctl,
    /// /etc/mdevctl.d, or the output of `mdevctl list --defined`
    Mdevctl,
}

fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    parsed.map_err(|error| format!("{error}; write it like 30s or 5m"))
}

fn count(text: &str) -> Result<Count, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "max" => Ok(Count::Max),
        "unset" => Ok(Count::Unset),
        number => number.parse().map(Count::Exactly).or(Err("give a number up to 65535, `max` or `unset`")),
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write a label as KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}
