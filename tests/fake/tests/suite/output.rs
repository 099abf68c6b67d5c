//! What `apply`, `give-back`, `plan` and `status` print: short, and true.

use pcie_fake::{Device, wait_until};

use crate::support::*;

fn accelerator_node() -> Node {
    Node::new([A, B, C].map(Device::accelerator), &accelerators()).with_kubelet()
}

#[test]
fn many_vfs_get_a_line_for_their_pf_and_one_for_their_pool() {
    let node = Node::new([Device::nic(A, "ens1").with_sriov(16)], "").with_kubelet();
    node.configure(&(sriov(16) + &vf_pool()));
    let applied = node.ctl("apply").exits(0);
    assert_mentions(
        &applied,
        &[&format!("take 16 VFs of {A} to VFIO"), &format!("offer 16 units in {POOL}")],
    );
    let returned = node.ctl("give-back").exits(0);
    assert_mentions(
        &returned,
        &[&format!("take each of 16 units out of pool {POOL}, to change the VF count of {A}")],
    );
    for text in [applied, returned] {
        assert!(text.lines().count() < 12 && !text.contains("unhealthy"), "{text}");
    }
    assert!(!node.log().lines().any(|line| line.contains("WARN") && line.contains("taken out of")));
    assert_eq!(node.ctl("apply -v").exits(0).matches("done: offer 0000:03:").count(), 16);
    let events = node.ctl_json("give-back")["events"].as_array().unwrap().clone();
    assert_eq!(
        events
            .iter()
            .filter(|it| it["kind"] == "withdraw" && it["pool"] == POOL && it["parent"] == A)
            .count(),
        16
    );
}

#[test]
fn units_that_leave_a_pool_for_different_reasons_get_a_line_for_each() {
    let node = Node::new([Device::nic(A, "ens1").with_sriov(4)], &(sriov(4) + &vf_pool())).with_kubelet();
    let half = |name, vfs| named_pool(name, &format!("parent = \"{A}\", vf = \"{vfs}\""));
    node.configure(&(sriov(4) + &half("example.com/low", "0-1") + &half("example.com/high", "2-3")));
    let moved =
        |to| format!("take each of 2 units out of pool {POOL}, to move it to pool example.com/{to}\n");
    assert_mentions(&node.ctl("apply").exits(0), &[&moved("low"), &moved("high")]);
}

#[test]
fn nothing_to_do_never_stands_above_a_problem() {
    let node = accelerator_node();
    node.apply(&(accelerators() + &named_pool("example.com/none", "id = \"dead:beef\"")));
    for command in ["plan", "apply"] {
        let text = node.ctl(command).exits(0);
        assert!(text.contains("matches nothing") && !text.contains("Nothing to do"), "{text}");
    }
}

#[test]
fn status_says_given_back_only_when_no_device_is_held() {
    let node = accelerator_node();
    let holder = node.run_pod("holder", POOL, &[A, B]);
    node.ctl("give-back --timeout 200ms").exits(5);
    wait_until("the free unit to go back", || {
        node.ctl("status").out.contains("not finished, with 2 devices to go")
    });
    node.end_pod(&holder);
    wait_until("the others to go back", || node.ctl("status").out.starts_with("Devices are given back"));
    assert_eq!([A, B, C].map(|address| node.kernel.driver(address)), ["accel"; 3]);
}

#[test]
fn a_change_within_a_pool_names_the_key_that_changes() {
    let node = accelerator_node();
    for key in ["driver = \"host\"", "serve = \"dra\""] {
        node.configure(&(accelerators() + key));
        assert_mentions(
            &node.ctl("plan").exits(0),
            &[&format!("out of pool {POOL}, to offer it with {key}")],
        );
    }
}

#[test]
fn status_names_the_files_that_are_not_applied() {
    const DROP_IN: &str = "etc/pcie-agent/conf.d/more.toml";
    let node = accelerator_node();
    let unapplied = || {
        Vec::from_iter(node.status().unapplied.iter().map(|path| path.rsplit('/').next().unwrap().to_owned()))
    };
    assert_eq!(unapplied(), NONE);
    node.write(DROP_IN, "", 0o644);
    node.configure(&(accelerators() + "reset = \"never\""));
    assert_eq!(unapplied(), ["config.toml", "more.toml"]);
    assert_mentions(&node.ctl("status").exits(0), &["more.toml has changes that are not in force"]);
    node.ctl("apply").exits(0);
    assert_eq!(unapplied(), NONE);
    node.kernel.remove(DROP_IN);
    assert_eq!(unapplied(), ["more.toml"]);
}

#[test]
fn doctor_names_the_files_among_the_drop_ins_that_are_not_read() {
    let node = accelerator_node();
    let add = |name: &str| node.write(&format!("etc/pcie-agent/conf.d/{name}"), "", 0o644);
    for name in ["more.toml", ".more.toml.swp"] {
        add(name);
    }
    assert!(!node.ctl("doctor").out.contains("does not read"));
    for name in ["nics.toml.txt", "gpus.conf", "DRIVES.TOML"] {
        add(name);
    }
    assert_mentions(&node.ctl("doctor").out, &["conf.d: DRIVES.TOML, gpus.conf, nics.toml.txt\n"]);
}

#[test]
fn plan_notices_a_hook_that_cannot_be_run() {
    let node = accelerator_node();
    let program = node.kernel.path("hook");
    node.configure(&format!("{}release = [{program:?}]", accelerators()));
    assert_mentions(
        &node.ctl("plan").exits(0),
        &["`release` hook cannot be run", "/hook: No such file", "config.toml:1"],
    );
    node.write("hook", "#!/bin/sh\n", 0o644);
    assert_mentions(&node.ctl("plan").exits(0), &["no executable file"]);
    node.write("hook", "#!/bin/sh\n", 0o755);
    assert_eq!(node.ctl("plan").exits(0), "Nothing to do.\n");
}

#[test]
fn a_cordon_says_what_it_has_not_done_and_shows_in_status() {
    let node = Node::new([Device::nic(A, "ens1").with_sriov(2)], &(sriov(2) + &vf_pool())).with_kubelet();
    assert_mentions(&node.ctl("cordon ens1").exits(0), &["its VFs stay in service", "cordon POOL"]);
    assert!(node.ctl(&format!("cordon {POOL} --dry-run")).exits(0).starts_with("Dry run"));
    assert!(!node.ctl("status").exits(0).contains("cordoned"));
    node.ctl(&format!("cordon {POOL}")).exits(0);
    assert_mentions(
        &node.ctl("status").exits(0),
        &[&format!("2 cordoned units, until `agentctl uncordon {POOL}`")],
    );
}

#[test]
fn doctor_names_the_pools_that_the_kubelet_lacks_and_saved_files_blame_no_shim() {
    let node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
    assert_mentions(&node.ctl("doctor").out, &[&format!("does not have {POOL}: pcie-shim is not connected")]);
    assert_mentions(&Capture::of(&node).ctl("status"), &["saved files do not say"]);
    let served = accelerator_node();
    wait_until("the pool to be registered", || served.status().pools[0].registered);
    assert!(!served.ctl("doctor").out.contains("does not have"));
}

#[test]
fn a_pool_of_vfs_that_no_rule_makes_is_told_to_add_one() {
    let node = Node::new([Device::nic(A, "ens1").with_sriov(2)], &vf_pool()).with_agent();
    assert_mentions(&node.ctl("plan").exits(0), &[&format!("{A} has no VFs; add a [[sriov]] rule")]);
}

#[test]
fn plan_takes_one_of_the_nodes_drop_ins_for_itself() {
    const DROP_IN: &str = "etc/pcie-agent/conf.d/more.toml";
    let node = Node::new([Device::accelerator(A)], "").with_agent();
    node.write(DROP_IN, &accelerators(), 0o644);
    let planned = node.ctl(&format!("plan {}", node.kernel.path(DROP_IN).display())).exits(0);
    assert_mentions(&planned, &[&format!("offer {A}")]);
}

#[test]
fn show_gives_each_reason_once_during_a_give_back_and_after_it() {
    let node = accelerator_node();
    let holder = node.run_pod("holder", POOL, &[A]);
    node.ctl("give-back --timeout 200ms").exits(5);
    assert_eq!(node.device(A).reason.matches("out of pool").count(), 1);
    node.end_pod(&holder);
    assert_mentions(&node.wait_state(A, "host").reason, &["`give-back`"]);
    assert!(!node.ctl("status").exits(0).contains("No pools"));
}
