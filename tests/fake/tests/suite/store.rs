//! P8: kills, damage and a full disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use pcie_agent_api::{ActRequest, Action, Query};
use pcie_fake::{Device, wait_until};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::*;

fn state(node: &Node, name: &str) -> PathBuf {
    node.kernel.path(STATE).join(name)
}

fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read = |path: PathBuf| {
        if path.is_dir() { files(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() }
    };
    folder.read_dir().unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

fn cordon(node: &Node, address: &str, on: bool) -> Result<(), tonic::Status> {
    let action = if on { Action::Cordon } else { Action::Uncordon };
    let request = ActRequest { action: action.into(), device: address.into(), dry_run: false };
    node.call(async |agent| agent.act(request).await).map(drop)
}

/// Turn N leases `A` to pod N, and cordons `B` if N is odd. Gives the last step that was
/// acknowledged, where a turn is two steps.
fn write_until_killed(node: &Node, acknowledged: u64) -> u64 {
    let step = |step: &u64| match (step / 2, step % 2) {
        (turn, 0) => node.prepare(turn, &[A]).is_ok(),
        (turn, _) => cordon(node, B, turn % 2 == 1).is_ok(),
    };
    wait_until("the agent to listen or to die", || node.socket().exists() || node.agent_has_ended());
    (acknowledged + 1..).take_while(step).last().unwrap_or(acknowledged)
}

#[test]
fn p8_200_kills_at_random_moments_lose_no_acknowledged_record() {
    let mut node = Node::new([A, B].map(Device::accelerator), &(accelerators() + "reset = \"never\""));
    node.start_agent();
    // It follows the machine's speed, so that about half of the kills fall in the start.
    let mut window = Duration::from_millis(50);
    node.settle();
    node.prepare(0, &[A]).unwrap();
    let (mut random, mut acknowledged) = (TestRng::from_seed(RngAlgorithm::ChaCha, &[4; 32]), 1);
    let (kills, mut in_start) = (rounds(200, 2000), 0);
    for kill in 0..kills {
        node.kill_agent();
        let _absent = fs::remove_file(node.socket());
        node.spawn_agent();
        let delay = window * (random.next_u32() % 1000) / 1000;
        let reached = std::thread::scope(|scope| {
            let writer = scope.spawn(|| write_until_killed(&node, acknowledged));
            std::thread::sleep(delay);
            node.agent.as_ref().unwrap().signal(Signal::SIGKILL);
            writer.join().unwrap()
        });
        if std::mem::replace(&mut acknowledged, reached) == reached {
            // The next kill then meets whatever this one has left half done.
            (in_start, window) = (in_start + 1, window * 6 / 5);
            continue;
        }
        window = window * 5 / 6;
        node.start_agent();
        // The step after the last one that was acknowledged may have been stored, wholly or in part.
        let (turn, cordoned) = (acknowledged / 2, node.device(B).state == "cordoned");
        let history = node.call(async |agent| agent.get_history(Query::default()).await).unwrap().tenures;
        let known =
            |pod| history.iter().any(|tenure| tenure.holder.as_ref().unwrap().pod_uid == Some(uid(pod)));
        if acknowledged % 2 == 0 {
            assert_eq!(node.lessee(A), Some(uid(turn)), "kill {kill}");
        } else {
            assert_eq!(cordoned, turn % 2 == 1, "kill {kill}");
        }
        assert!(known(turn), "kill {kill} lost pod {turn}");
        assert!(node.status().problems.iter().all(|problem| problem.kind != "store"), "kill {kill}");
    }
    assert!(in_start > 0 && in_start < kills, "{in_start} of {kills} kills came before any write");
    announce(&format!(
        "store: {kills} kills, {in_start} before the first write, {acknowledged} records acknowledged"
    ));
}

/// A pod runs on `A`, `B` is free and clean, and the agent is stopped. After the damage, `A` is
/// still its pod's and `B` is served.
fn survives(damage: impl FnOnce(&Node)) -> Node {
    let mut node = Node::new([A, B].map(Device::accelerator), &accelerators()).with_kubelet();
    let holder = node.run_pod("holder", POOL, &[A]);
    node.ctl(&format!("reset {B}")).exits(0);
    node.agent.as_ref().unwrap().signal(Signal::SIGTERM);
    wait_until("the agent to stop", || node.agent_has_ended());
    damage(&node);
    node.kernel.clear_log();
    node.start_agent();
    wait_until("the holder to be known", || node.lessee(A) == Some(holder.pod.uid.clone()));
    // Before the shim's first report, a new pod cannot be told from one that a lost record named.
    wait_until("the shim to report", || node.status().pools[0].registered);
    node.run_pod("next", POOL, &[B]);
    node.kernel.exit(holder.pid);
    node.start_container(&holder.pod).unwrap();
    assert_eq!(node.kernel.writes_to(A), NONE);
    node
}

fn scramble(file: &Path) {
    let bytes = fs::read(file).unwrap();
    fs::write(file, bytes.iter().map(|byte| byte.rotate_left(3) ^ 0x5a).collect::<Vec<_>>()).unwrap();
}

fn tear(file: &Path) {
    let bytes = fs::read(file).unwrap();
    fs::write(file, &bytes[..bytes.len() / 2]).unwrap();
}

/// The damage is reported, and a unit whose record may be stale counts as dirty.
#[track_caller]
fn assert_rebuilt(node: &Node) {
    assert_mentions(&node.problem("store"), &["damaged"]);
    assert_eq!(node.kernel.resets(B), 1);
}

#[test]
fn p8_a_snapshot_torn_in_the_making_is_no_damage() {
    let node =
        survives(|node| fs::write(state(node, "sled/snap.7FFFFFFFFFFFFFFF.generating"), b"torn").unwrap());
    assert_eq!((node.status().problems, node.kernel.resets(B)), (vec![], 0));
}

#[test]
fn p8_a_torn_snapshot_leaves_held_units_held_and_the_rest_served() {
    assert_rebuilt(&survives(|node| fs::write(state(node, "sled/snap.7FFFFFFFFFFFFFFF"), [7; 40]).unwrap()));
}

#[test]
fn p8_a_torn_copy_is_written_again_from_the_database() {
    let node = survives(|node| tear(&state(node, "state.json")));
    assert_eq!(node.kernel.resets(B), 0);
    serde_json::from_slice::<serde_json::Value>(&fs::read(state(&node, "state.json")).unwrap()).unwrap();
}

#[test]
fn p8_a_corrupt_database_is_rebuilt_from_the_copy() {
    assert_rebuilt(&survives(|node| scramble(&state(node, "sled/db"))));
    assert_rebuilt(&survives(|node| files(&state(node, "sled")).keys().for_each(|file| scramble(file))));
}

#[test]
fn p8_a_deleted_database_is_rebuilt_with_its_undo_records() {
    let node = survives(|node| fs::remove_dir_all(state(node, "sled")).unwrap());
    assert_rebuilt(&node);
    // A pod's name comes with the report after its start.
    wait_until("a change that waits for both pods", || {
        let pending = format!("{:?}", node.reload("").pending);
        pending.contains("default/holder") && pending.contains("default/next")
    });
    assert_mentions(&format!("{:?}", node.device(A).found_on), &["accel"]);
}

#[test]
fn p8_state_that_is_wholly_unreadable_is_not_taken_for_empty() {
    assert_rebuilt(&survives(|node| files(&state(node, "")).keys().for_each(|file| scramble(file))));
}

#[test]
fn p8_with_no_state_at_all_holders_are_found_again() {
    assert_eq!(survives(|node| fs::remove_dir_all(state(node, "")).unwrap()).kernel.resets(B), 1);
}

#[test]
fn p3_a_pod_that_was_seen_at_its_unit_is_adopted_even_before_any_report() {
    for (asking, resets) in [(1, 0), (2, 1)] {
        let mut node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
        let pid = node.kernel.spawn_in_pod(&uid(1));
        node.kill_agent();
        node.kernel.open_group(pid, node.kernel.group(A)).unwrap();
        fs::remove_dir_all(state(&node, "")).unwrap();
        node.start_agent();
        wait_until("the holder to be known", || node.lessee(A) == Some(uid(1)));
        node.kernel.exit(pid);
        node.prepare(asking, &[A]).unwrap();
        assert_eq!(node.kernel.resets(A), resets, "pod {asking}");
    }
}

#[test]
fn p3_a_lease_is_in_the_copy_before_its_hook_or_its_container_starts() {
    let node = Node::new([A, B].map(Device::accelerator), "").with_agent();
    let copy = state(&node, "state.json");
    let hook = format!("prepare = [\"/bin/sh\", \"-c\", 'grep -q $PCIE_POD_UID $0', {copy:?}]\n");
    node.reload(&(pool(&at(A)) + &hook + &named_pool("example.com/plain", &at(B))));
    node.prepare(1, &[A]).unwrap();
    node.prepare_in("example.com/plain", 2, &[B]).unwrap();
    assert_mentions(&fs::read_to_string(copy).unwrap(), &[&uid(2)]);
}

#[test]
fn state_from_a_newer_format_is_refused_untouched() {
    let mut node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
    node.kill_agent();
    fs::write(state(&node, "state.json"), r#"{"format":999,"shape":"unknown"}"#).unwrap();
    let before = files(&state(&node, ""));
    node.configure("");
    node.kernel.clear_log();
    let output = node.agent_command().output().unwrap();
    assert!(!output.status.success());
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["newer", "999"]);
    assert!(files(&state(&node, "")) == before && node.kernel.ops().is_empty());
}

#[test]
fn a_second_agent_is_refused_and_disturbs_nothing() {
    let node = Node::new([Device::accelerator(A)], &accelerators()).with_agent();
    let output = node.agent_command().output().unwrap();
    assert!(!output.status.success());
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["another agent"]);
    node.prepare(1, &[A]).unwrap();
}

#[test]
fn the_store_stays_bounded_over_many_leases() {
    const LIMIT: usize = 16 << 20;
    let units: Vec<_> = (1..=50).map(|bus| format!("0000:{bus:02x}:00.0")).collect();
    let devices = units.iter().map(|address| Device::accelerator(address).preset(VFIO));
    let node = Node::new(devices, &(accelerators() + "reset = \"never\"")).with_agent();
    let (pods, mut largest) = (rounds(15_000, 100_000) / 50, 0);
    for pod in 0..pods {
        node.prepare(pod, &units).unwrap();
        let on_disk = ["sled/db", "state.json"].iter().filter_map(|name| state(&node, name).metadata().ok());
        largest = largest.max(on_disk.map(|file| usize::try_from(file.len()).unwrap()).sum());
    }
    let history = node.call(async |agent| agent.get_history(Query::default()).await).unwrap().tenures;
    assert_eq!(history.len(), 1000 + units.len());
    node.agent.as_ref().unwrap().signal(Signal::SIGSTOP);
    largest = largest.max(files(&state(&node, "")).values().map(Vec::len).sum());
    assert!(largest < LIMIT, "the store grew to {largest} bytes");
    announce(&format!("store: at most {} KiB over {} leases", largest >> 10, pods * 50));
}

/// Runs the calling test again in a mount namespace of its own. True in that second run.
fn in_a_mount_namespace() -> bool {
    const VARIABLE: &str = "PCIE_TEST_NAMESPACE";
    if std::env::var_os(VARIABLE).is_some() {
        return true;
    }
    let mut unshare = Command::new("unshare");
    unshare.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user")).arg("--mount");
    unshare.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
    let output = unshare.env(VARIABLE, "1").output().expect("this test needs unshare");
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "in its namespace, which takes root or user namespaces:\n{printed}"
    );
    false
}

#[test]
fn p8_on_a_full_disk_records_go_to_run_and_return_when_there_is_room() {
    if !in_a_mount_namespace() {
        return;
    }
    let node = Node::new([A, B, C].map(Device::accelerator), &pool(&format!("address = {:?}", [A, B])));
    let folder = node.kernel.path(STATE);
    fs::create_dir_all(&folder).unwrap();
    assert!(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=4m", "none"])
            .arg(&folder)
            .status()
            .unwrap()
            .success()
    );
    let mut node = node.with_agent();
    node.prepare(1, &[A]).unwrap();
    assert_eq!(
        fs::write(folder.join("filler"), vec![1; 4 << 20]).unwrap_err().kind(),
        std::io::ErrorKind::StorageFull
    );

    node.prepare(2, &[B]).unwrap();
    node.reload(&accelerators());
    assert_mentions(&node.problem("store"), &["No space left", "run/pcie-agent"]);
    for room in [false, true] {
        if room {
            fs::remove_file(folder.join("filler")).unwrap();
            wait_until("the return to the disk", || node.status().problems.is_empty());
            node.power_cycle();
        }
        node.start_agent();
        node.wait_state(C, "free");
        assert_eq!([A, B].map(|id| node.lessee(id)), [1, 2].map(|pod| Some(uid(pod))));
        assert_eq!(node.device(C).found_on(), "accel");
    }
    node.kill_agent();
    assert!(Command::new("umount").arg("--lazy").arg(&folder).status().unwrap().success());
}

#[test]
fn p8_a_stored_config_that_cannot_be_parsed_tears_nothing_down() {
    let mut node = Node::new([Device::nic(A, "ens1").with_sriov(2)], &(sriov(2) + &vf_pool())).with_agent();
    node.agent.as_ref().unwrap().signal(Signal::SIGTERM);
    wait_until("the agent to stop", || node.agent_has_ended());
    let copy = fs::read_to_string(state(&node, "state.json")).unwrap();
    assert_mentions(&copy, &["[[pool]]"]);
    fs::write(state(&node, "state.json"), copy.replace("[[pool]]", "[[pond]]")).unwrap();
    fs::remove_dir_all(state(&node, "sled")).unwrap();
    node.configure("[[pool]\n");
    node.kernel.clear_log();
    node.start_agent();
    node.problem("config");
    let status = node.status();
    assert_eq!((status.pending, status.pools[0].free, node.kernel.writes()), (vec![], 2, vec![]));
}
