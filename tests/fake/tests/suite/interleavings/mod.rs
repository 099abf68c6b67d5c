//! Seeded interleavings of pods, reloads, reports, crashes and reboots, around the real reconciler,
//! store, scanner and jobs. The kubelet and the shim are models, and the kernel is the fake.

mod cluster;
mod ending;
mod hardware;
mod outage;
mod steps;
mod witness;
mod world;

use std::cell::RefCell;
use std::sync::Mutex;

use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use self::hardware::Hardware;
use self::steps::Step;
use self::witness::Tally;
use self::world::{Sabotage, World};
use crate::support::{announce, rounds};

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
        running.into_iter().chain(outage).chain(tries).try_for_each(|step| world.take(step)).unwrap();
        world.end().unwrap();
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
