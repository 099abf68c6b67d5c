//! The same for the hand-over of a unit from one pod to the next.

use pcie_fake::{Fault, parsed, wait_until};
use pcie_vfio::Op;

use super::crashes::kill_at;
use super::errors::errnos;
use crate::hooks::Journalled;
use crate::support::*;

fn after_the_first_pod() -> Journalled {
    let rig = Journalled::new();
    rig.node.prepare(1, &[A]).unwrap();
    rig.node.try_reload(false).unwrap();
    rig
}

/// A step whose end was not yet recorded is run again, so repeats count once.
fn steps_between(rig: &Journalled) -> Vec<String> {
    let mut lines = rig.lines().split_off(2);
    lines.dedup();
    lines
}

#[test]
fn p5_a_crash_at_any_point_of_a_release_keeps_release_reset_and_prepare_in_order() {
    let mut points = 0;
    loop {
        let mut rig = after_the_first_pod();
        let (trap, struck) = kill_at(&rig.node.kernel, points);
        let handed = rig
            .node
            .report(&[])
            .and_then(|()| rig.node.try_reload(false))
            .and_then(|_| rig.node.prepare(2, &[A]));
        drop(trap);
        let Some(case) = struck.get() else { break handed.unwrap() };
        rig.node.start_agent();
        rig.node.prepare(2, &[A]).unwrap_or_else(|error| panic!("{case}: {error}"));
        assert_eq!(steps_between(&rig), ["release 1", "reset", "prepare 2"], "{case}");
        assert_eq!(rig.node.lessee(A), Some(uid(2)), "{case}");
        assert!(rig.node.kernel.resets(A1) >= 2, "{case}");
        points += 1;
    }
    assert!(points >= 7, "{points} points cannot cover two resets and a commit");
    announce(&format!("crash sweep, release: {points} points"));
}

#[test]
fn p5_any_error_in_a_release_quarantines() {
    let resets = [A, A1].map(|address| Op::Reset { address: parsed(address) });
    let cases: Vec<_> =
        resets.iter().flat_map(|op| errnos(op).iter().map(|errno| (op.clone(), *errno))).collect();
    for (chosen, errno) in cases.clone() {
        let rig = after_the_first_pod();
        let trap = rig.node.kernel.trap_op(Fault::Fail(errno), move |op| *op == chosen);
        rig.node.report(&[]).unwrap();
        assert_mentions(&rig.node.problem("quarantined"), &["reset", &format!("os error {}", errno as i32)]);
        rig.node.prepare(2, &[A]).unwrap_err();
        drop(trap);
        rig.node.ctl(&format!("uncordon {A}")).exits(0);
        wait_until("the next pod to start", || rig.node.prepare(2, &[A]).is_ok());
        assert_eq!(steps_between(&rig), ["release 1", "reset", "prepare 2"]);
    }
    announce(&format!("error sweep, release: {} errors in {} ops", cases.len(), resets.len()));
}
