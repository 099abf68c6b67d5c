//! Seeded interleavings of pods, reloads, reports, crashes, damage and reboots, around the real reconciler,
//! store, scanner and jobs. The kubelet and the shim are models, and the kernel is the fake.

mod cluster;
mod ending;
mod hardware;
mod outage;
mod steps;
mod witness;
mod world;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Mutex;

use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use self::hardware::Hardware;
use self::steps::Step;
use self::witness::Tally;
use self::world::{Sabotage, World};
use crate::support::{A, announce, rounds, uid};

/// A broken promise, in words.
type Verdict = Result<(), String>;

fn explore(
    hardware: Hardware,
    seed: u64,
    cases: u64,
    sabotage: Option<Sabotage>,
) -> Result<Tally, TestError<Vec<Step>>> {
    let config = Config {
        cases: cases.try_into().unwrap(),
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_iters: if sabotage.is_some() { 0 } else { 3000 },
        failure_persistence: None,
        ..Config::default()
    };
    let total = RefCell::new(Tally::default());
    TestRunner::new(config).run(&steps::sequence(), |steps| {
        let mut world = World::new(hardware, sabotage);
        steps.iter().try_for_each(|step| world.take(*step)).map_err(TestCaseError::fail)?;
        world.end().map_err(TestCaseError::fail)?;
        total.borrow_mut().add(&world.witness.tally);
        Ok(())
    })?;
    Ok(total.into_inner())
}

#[test]
fn p2_p3_p7_hold_and_no_unit_leaks_in_any_interleaving() {
    const CASES_PER_SEED: u64 = 200;
    let (seeds, total) = (rounds(2, 50), Mutex::new(Tally::default()));
    // To take a long run up again where it stopped.
    let from: u64 = std::env::var("PCIE_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    assert!(from < seeds, "PCIE_FIRST_SEED must be less than {seeds}");
    let every_other_seed = |first, hardware| {
        for seed in (from + first..seeds).step_by(2) {
            let tally = explore(hardware, seed, CASES_PER_SEED, None)
                .unwrap_or_else(|error| panic!("seed {seed}: {error:?}"));
            println!("seed {seed}: {tally}");
            total.lock().unwrap().add(&tally);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| every_other_seed(0, Hardware::Vfs));
        every_other_seed(1, Hardware::Gpus);
    });
    let (cases, total) = ((seeds - from) * CASES_PER_SEED, total.into_inner().unwrap());
    announce(&format!("interleavings: {cases}, with {total}"));
    total.assert_each_at_least(cases / 100);
}

#[test]
fn p3_a_release_waits_for_hardware_that_a_boot_could_not_set_up_at_the_first_tries() {
    use Step::*;
    for unit in [0, 1] {
        let mut world = World::new(Hardware::Vfs, None);
        let running = [Admit { unit, two: false, heard: true }, PreStart(0), Flow];
        let outage = [Reboot { swap: false }, Start(u8::MAX), Break(3), Delete(0)];
        let tries = [Flow, Wait(3000)].repeat(5);
        world.take_all(running.into_iter().chain(outage).chain(tries));
        world.end().unwrap();
    }
}

/// Gives the stage that the copy has for the first pod's lease, if it still has that lease.
fn lose_the_database_after_a_hand_over(copied_after_moves: usize, keeps_it_open: bool) -> Option<String> {
    use Step::*;
    let mut world = World::new(Hardware::Vfs, None);
    let (folder, restart) = (world.outage.state_dir(), Start(u8::MAX));
    let next_pod = [Admit { unit: 0, two: false, heard: true }, PreStart(0)];
    world.take_all(next_pod.into_iter().chain([Flow, Delete(0)]).chain(next_pod));
    // A start brings the copy up to date.
    world.take_all([Agent { moves: 1, seed: 0 }].repeat(copied_after_moves));
    world.take_all([Crash, restart]);
    let copy = std::fs::read(folder.join("state.json")).unwrap();
    world.take_all([Flow, PreStart(0), Flow].into_iter().chain((!keeps_it_open).then_some(Toggle(0))));
    assert!(world.cluster.pods[1].process.is_some() && world.cluster.pods[1].is_on(A));

    world.take_all([Crash]);
    std::fs::remove_dir_all(folder.join("sled")).unwrap();
    std::fs::write(folder.join("state.json"), &copy).unwrap();
    world.take_all([restart].into_iter().chain([Flow, Wait(3000)].repeat(3)));
    world.end().unwrap();

    let copy: serde_json::Value = serde_json::from_slice(&copy).unwrap();
    let lease = &copy["records"][format!("unit/{A}")]["record"]["lease"];
    (lease["tenant"]["uid"] == uid(0)).then(|| lease["stage"].as_str().unwrap_or("active").to_owned())
}

#[test]
fn p3_a_lease_from_a_lagging_copy_is_not_cleaned_up_under_the_next_pod() {
    for keeps_it_open in [true, false] {
        let stages = (0..).map_while(|moves| lose_the_database_after_a_hand_over(moves, keeps_it_open));
        assert_eq!(
            BTreeSet::from_iter(stages.take(40)),
            ["active", "release_hook_due", "reset_due"].map(String::from).into()
        );
    }
}

#[track_caller]
fn catches(sabotage: Sabotage, promise: &str) {
    for hardware in [Hardware::Vfs, Hardware::Gpus] {
        match explore(hardware, 0, 10_000, Some(sabotage)) {
            Err(TestError::Fail(reason, _)) => assert!(reason.message().starts_with(promise), "{reason}"),
            other => panic!("{sabotage:?} went unnoticed on {hardware:?}: {other:?}"),
        }
    }
}

#[test]
fn the_interleavings_catch_a_holder_that_counts_as_gone_while_its_processes_run() {
    catches(Sabotage::ProcessesOutOfSight, "P3: ");
}

#[test]
fn the_interleavings_catch_a_hand_over_with_no_reset() {
    catches(Sabotage::ResetsDoNothing, "P3: no reset since the last pod");
}

#[test]
fn the_interleavings_catch_an_unreachable_kubelet_that_is_taken_for_free() {
    catches(Sabotage::UnreachableMeansFree, "P7: ");
}
