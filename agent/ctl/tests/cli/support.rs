use std::path::{Path, PathBuf};

use pcie_fake::{Device, FakeKernel};
use serde_json::Value;

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: u8,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    /// `dir` is shown as nothing, so that paths read as they would on a host.
    pub(crate) fn of(args: &[&str], dir: &Path) -> Self {
        let (mut out, mut err) = (Vec::new(), Vec::new());
        let code = agentctl::run(["agentctl"].iter().chain(args), &mut out, &mut err);
        let text = |bytes| String::from_utf8(bytes).unwrap().replace(text(dir).trim_end_matches('/'), "");
        Self { code, out: text(out), err: text(err) }
    }

    #[track_caller]
    pub(crate) fn exits(self, code: u8) -> Self {
        assert_eq!(self.code, code, "{}", self.all());
        self
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Self {
        assert!(self.all().contains(words), "no {words:?} in:\n{}", self.all());
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}:\n{}", self.all()))
    }

    pub(crate) fn all(&self) -> String {
        format!("{}--- stderr\n{}--- exit {}", self.out, self.err, self.code)
    }
}

pub(crate) fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub(crate) fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// A host with no agent.
pub(crate) struct Host(pub(crate) FakeKernel);

impl Host {
    pub(crate) fn of(kernel: FakeKernel) -> Self {
        // Golden output must not change with the built-in database.
        kernel.write("usr/share/hwdata/pci.ids", include_str!("pci.ids"));
        Self(kernel)
    }

    /// A NIC with two VFs, a GPU with its audio function, and two disks, one of them mounted.
    pub(crate) fn typical() -> Self {
        let nic = Device::nic("0000:10:00.0", "ens1f0").with_sriov(8).tune_sriov(|it| it.preset_vfs = 2);
        let kernel = FakeKernel::new([
            Device::bridge("0000:00:01.0"),
            Device::bridge("0000:00:02.0"),
            nic.behind("0000:00:01.0"),
            Device::gpu("0000:20:00.0").behind("0000:00:02.0"),
            Device::audio("0000:20:00.1").behind("0000:00:02.0"),
            Device::nvme("0000:30:00.0", 0),
            Device { numa: Some(-1), ..Device::nvme("0000:31:00.0", 1) },
        ]);
        kernel.mount("nvme0n1p1", "/");
        Self::of(kernel)
    }

    pub(crate) fn configured(self, config: &str) -> Self {
        self.0.write("etc/pcie-agent/config.toml", config);
        self
    }

    pub(crate) fn run(&self, args: &[&str]) -> Ran {
        let root = self.0.path("");
        Ran::of(&[args, &["--root", text(&root)]].concat(), &root)
    }

    /// Runs a command in whose arguments FILE stands for a file with this content.
    pub(crate) fn run_on(&self, args: &[&str], content: impl AsRef<[u8]>) -> Ran {
        self.0.write("input", content);
        let file = self.0.path("input");
        self.run(&Vec::from_iter(args.iter().map(|arg| if *arg == "FILE" { text(&file) } else { arg })))
    }
}
