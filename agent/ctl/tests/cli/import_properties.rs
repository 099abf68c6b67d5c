//! Seeded properties of the importers.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use pcie_fake::{Device, FakeKernel};
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::import::{import, resource};
use crate::support::{Host, repository};

const PFS: [(&str, &str); 2] = [("ens3", "0000:10:00.0"), ("ens3f0", "0000:20:00.0")];

/// One PF's VFs are on VFIO, the other's on the host's driver.
fn host() -> Host {
    let pfs = PFS.iter().zip([Some("vfio-pci"), None]).map(|((name, address), driver)| {
        Device::nic(address, name).with_sriov(4).tune_sriov(|sriov| {
            (sriov.preset_vfs, sriov.vf_preset) = (4, driver.map(pcie_fake::parsed));
        })
    });
    Host::of(FakeKernel::new(pfs.chain([Device::nic("0000:30:00.0", "eno1"), Device::gpu("0000:40:00.0")])))
}

fn bare() -> Host {
    Host::of(FakeKernel::new([]))
}

static DEVICES: LazyLock<Value> = LazyLock::new(|| host().run(&["list", "-o", "json"]).json());

/// A selector of sriov-network-device-plugin.
#[derive(Clone, Debug)]
struct Old {
    devices: Vec<&'static str>,
    /// An index of `PFS`, and the first and last VF.
    pfs: Vec<(usize, u64, u64)>,
    by_address: bool,
}

impl Old {
    fn any() -> impl Strategy<Value = Self> {
        let pfs = vec((0..2usize, 0..4u64, 0..4u64).prop_map(|(pf, a, b)| (pf, a.min(b), a.max(b))), 0..3);
        (subsequence(vec!["10c9", "10ca", "2330"], 0..3), pfs, any::<bool>())
            .prop_map(|(devices, pfs, by_address)| Self { devices, pfs, by_address })
    }

    fn json(&self, driver: &str) -> Value {
        let name = |pf: usize| if self.by_address { PFS[pf].1 } else { PFS[pf].0 };
        let pfs =
            Vec::from_iter(self.pfs.iter().map(|(pf, first, last)| format!("{}#{first}-{last}", name(*pf))));
        let key = if self.by_address { "rootDevices" } else { "pfNames" };
        json!({ "devices": self.devices, "drivers": [driver], key: pfs })
    }

    fn selects(&self, device: &Value) -> bool {
        let entry = self.pfs.iter().find(|(pf, ..)| device["parent"] == PFS[*pf].1);
        let in_range =
            entry.is_some_and(|(_, a, b)| (*a..=*b).contains(&device["vf_index"].as_u64().unwrap()));
        let (id, class) = (device["id"].as_str().unwrap(), device["class"].as_str().unwrap());
        (class.starts_with("02") && device["vfs"].as_u64().unwrap_or(0) == 0)
            && (self.devices.is_empty() || self.devices.contains(&&id[5..]))
            && (self.pfs.is_empty() || in_range)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn an_import_selects_what_the_plugin_did_and_binds_nothing(
        pools in vec((select(vec!["vfio-pci", "igbvf", "igb", "nouveau"]), vec(Old::any(), 1..3)), 1..5),
    ) {
        let list = pools.iter().enumerate().map(|(index, (driver, selectors))| {
            json!({ "resourceName": index, "selectors": Vec::from_iter(selectors.iter().map(|it| it.json(driver))) })
        });
        let host = host();
        let config = import(&host, "sriov-dp", json!({ "resourceList": Vec::from_iter(list) }).to_string()).exits(0).out;
        let host = host.configured(&config);
        let expected = DEVICES.as_array().unwrap().iter().map(|device| {
            let wants = |(driver, old): &(&str, Vec<Old>)| device["driver"] == *driver && old.iter().any(|it| it.selects(device));
            (device["address"].to_string(), json!(pools.iter().position(wants).map(|it| format!("example.com/{it}"))))
        });
        let listed = host.run(&["list", "-o", "json"]).json();
        let listed = listed.as_array().unwrap().iter().map(|it| (it["address"].to_string(), it["pool"].clone()));
        prop_assert_eq!(BTreeMap::from_iter(listed), BTreeMap::from_iter(expected), "{}", config);
        let plan = host.run(&["plan", "-o", "json"]).exits(0);
        let binds = plan.json()["steps"].as_array().unwrap().iter().any(|step| step["action"] == "take");
        prop_assert!(!binds && !plan.out.contains("\"conflict\""), "{}{}", config, plan.out);
    }

    #[test]
    fn ids_and_addresses_are_read_in_any_spelling(
        id: u16, (domain, bus, slot) in (prop_oneof![Just(0u32), 0..0x20000u32], any::<u8>(), any::<u8>()),
        (prefix, space, upper, short) in ("(0x)?", "[ \t]{0,2}", any::<bool>(), any::<bool>()),
    ) {
        let (id, address) = (format!("{id:04x}"), format!("{domain:04x}:{bus:02x}:{:02x}.{}", slot >> 3, slot & 7));
        let typed = |text: &str| format!("{space}{}{space}", if upper { text.to_uppercase() } else { text.to_owned() });
        let written = typed(if short && domain == 0 { &address[5..] } else { &address });
        let selector = json!({ "vendors": typed(&format!("{prefix}{id}")), "pciAddresses": written });
        let (host, address) = (bare(), format!("address = \"{address}\""));
        import(&host, "sriov-dp", resource(selector)).says(&format!("\"{id}:*\"")).says(&address);
        import(&host, "driverctl", format!("{written} vfio-pci")).says(&address);
    }

    #[test]
    fn vf_lists_keep_their_indexes(indexes in btree_set(0..24u16, 1..12), gap in ", ?") {
        let written = Vec::from_iter(indexes.iter().rev().map(u16::to_string)).join(&gap);
        let config = import(&bare(), "sriov-dp", resource(json!({ "pfNames": format!("p#{written}") }))).exits(0).out;
        let ranges = config.split("vf = \"").nth(1).unwrap().split('"').next().unwrap().split(',');
        let read = ranges.flat_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            first.parse::<u16>().unwrap()..=last.parse().unwrap()
        });
        prop_assert_eq!(Vec::from_iter(read), Vec::from_iter(indexes));
    }

    #[test]
    fn a_damaged_file_is_converted_or_explained(edits in vec((any::<Index>(), 0..6usize, vec(any::<u8>(), 0..2), "[-:#&*,\\[\\]{}\"\n 0]{0,2}"), 1..4)) {
        let host = bare();
        for file in ["sriov-dp.json", "sriov-policy.yaml", "kubevirt.yaml", "driverctl.txt"] {
            let mut content = std::fs::read(repository("examples/import").join(file)).unwrap();
            for (at, cut, bytes, signs) in &edits {
                let at = at.index(content.len() - cut);
                content.splice(at..at + cut, if signs.is_empty() { bytes.clone() } else { signs.clone().into_bytes() });
            }
            let ran = import(&host, file.split('.').next().unwrap(), content);
            let explained = ran.code == 2 && ran.out.is_empty() && ran.err.starts_with("error: /input: ");
            prop_assert!(explained || pcie_agent::offline::check_config(file, &ran.exits(0).out).is_ok());
        }
    }
}
