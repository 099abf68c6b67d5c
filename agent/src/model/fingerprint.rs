//! What tells one piece of hardware from another. It is stored.

use std::fmt;

use itertools::Itertools;
use pcie_vfio::{Address, DeviceId, Mac, Vf};
use serde::{Deserialize, Serialize};

use super::printable;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub(crate) address: Address,
    pub(crate) id: DeviceId,
    pub(crate) subsystem: DeviceId,
    /// This and the next two are its parent's, for a VF or a mediated device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pcie_serial: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) nvme_serial: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) mac: Option<Mac>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) vf: Option<Vf>,
}

impl Fingerprint {
    /// Whether nothing tells the two apart, wherever each is. A serial counts where both show one.
    pub(crate) fn could_be(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
            one.is_none() || other.is_none() || one == other
        }
        (self.id, self.subsystem) == (other.id, other.subsystem)
            && self.vf.map(|vf| vf.index) == other.vf.map(|vf| vf.index)
            && agree(&self.pcie_serial, &other.pcie_serial)
            && agree(&self.nvme_serial, &other.nvme_serial)
            && agree(&self.mac, &other.mac)
    }

    pub(crate) fn matches(&self, other: &Self) -> bool {
        (self.address, self.vf) == (other.address, other.vf) && self.could_be(other)
    }

    /// Whether it is that hardware: at the same address, or anywhere if a serial shows it.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let has_serial =
            |it: &Self| it.pcie_serial.is_some() && self.nvme_serial.is_none() && self.vf.is_none();
        let named = (has_serial(self) && has_serial(other))
            || (self.nvme_serial.is_some() && other.nvme_serial.is_some())
            || (self.mac.is_some() && other.mac.is_some());
        let numbers = self.address.pci().zip(other.address.pci());
        self.matches(other)
            || (named
                && numbers.is_some_and(|(one, other)| one.function == other.function)
                && self.could_be(other))
    }

    /// Only its host driver can tell it from another of its model. Some drives all have the same
    /// PCIe serial, so an NVMe serial counts even beside one.
    pub(crate) fn needs_host_driver(&self) -> bool {
        self.vf.is_none()
            && (self.nvme_serial.is_some() || (self.pcie_serial.is_none() && self.mac.is_some()))
    }

    /// Its own serials, the PCIe one as `lspci` prints it.
    pub(crate) fn serials(&self) -> impl Iterator<Item = String> {
        let pcie = self.pcie_serial.map(|serial| format!("{:02x}", serial.to_be_bytes().iter().format("-")));
        self.nvme_serial
            .clone()
            .into_iter()
            .chain(pcie)
            .filter(|_| self.vf.is_none() && !self.address.is_mdev())
    }

    /// In either case, and a PCIe serial with dashes, colons or neither.
    pub(crate) fn has_serial(&self, wanted: &str) -> bool {
        let bare = || wanted.to_ascii_lowercase().trim_start_matches("0x").replace(['-', ':'], "");
        let pcie = self.pcie_serial.filter(|_| self.vf.is_none());
        self.serials().any(|serial| serial.eq_ignore_ascii_case(wanted))
            || pcie.is_some_and(|serial| format!("{serial:016x}") == bare())
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (subsystem {}", self.id, self.subsystem)?;
        if let Some(vf) = self.vf {
            write!(f, ", VF {} of {}", vf.index, vf.parent)?;
        }
        match (Self { vf: None, ..self.clone() }.serials().next(), self.mac) {
            (Some(serial), _) => write!(f, ", serial {})", printable(&serial)),
            (None, Some(mac)) => write!(f, ", MAC {mac})"),
            (None, None) => f.write_str(")"),
        }
    }
}
