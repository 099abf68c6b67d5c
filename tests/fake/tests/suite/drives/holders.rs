//! After whom a drive is erased, and when it never is.

use pcie_agent_api::{Holding, PrepareRequest, ReleaseRequest, Report, Serve, Tenant, Units, now_ns};
use pcie_fake::{Fault, wait_until};
use pcie_nvme::DriveRequest;
use pcie_vfio::Op;

use super::*;

#[test]
fn p10_the_next_pod_starts_only_after_the_erase_however_soon_it_comes() {
    let node = held(|_| {});
    node.kernel.drive(TWIN, fill);
    node.prepare(1, &[A]).unwrap();
    assert!(node.kernel.drive(OWN, is_whole), "a container's restart is no new holder");
    node.kernel.clear_log();
    node.prepare(2, &[A]).unwrap();
    assert!(!node.kernel.drive(OWN, has_secret) && node.kernel.drive(TWIN, is_whole));
    assert!(
        node.kernel.ops().iter().all(|op| matches!(op, Op::Reset { .. } | Op::Drive { .. })),
        "it left VFIO"
    );
    node.kernel.drive(OWN, fill);
    node.prepare(3, &[A]).unwrap();
    assert!(!node.kernel.drive(OWN, has_secret));
}

#[test]
fn p10_a_drive_that_was_never_handed_out_keeps_its_data_whatever_the_config_and_the_host_do() {
    let mut node = two_drives(fill).with_kubelet();
    node.wait_healthy(POOL, &[A]);
    for config in [pool(&at(A)), config(), named_pool("example.com/other", &at(A)) + WIPE, config()] {
        node.apply(&config);
    }
    node.power_cycle();
    let node = node.with_kubelet();
    node.wait_healthy(POOL, &[A]);
    node.ctl("give-back").exits(0);
    assert_eq!(node.kernel.driver(A), "nvme");
    assert!(node.kernel.drive(OWN, is_whole));
}

#[test]
fn plan_names_each_drive_that_will_be_erased_and_the_erase_that_a_give_back_needs() {
    let node = two_drives(|_| {});
    let plan = node.ctl("plan").exits(0);
    assert_mentions(&plan, &[&format!("all data on {A} (SN0) will be erased after each holder")]);
    assert!(!plan.contains(TWIN));
    let node = node.with_kubelet();
    node.run_pod("tenant", POOL, &[A]);
    node.kernel.drive(OWN, fill);
    let plan = node.ctl("give-back --dry-run").out;
    let places = [format!("erase {A} after pod"), format!("give {A} back")].map(|step| plan.find(&step));
    assert!(places[0].is_some() && places[0] < places[1], "{plan}");
    assert!(node.kernel.drive(OWN, is_whole));
}

#[test]
fn apply_names_a_drive_once_when_it_comes_to_be_erased() {
    let node = two_drives(|_| {}).with_kubelet();
    node.apply(&pool(&at(A)));
    node.configure(&config());
    assert_mentions(
        &node.ctl("apply").exits(0),
        &[&format!("all data on {A} (SN0) will be erased"), "Done."],
    );
    assert_eq!(node.ctl("apply").exits(0), "Nothing to do.\n");
}

#[test]
fn p10_give_back_and_a_move_to_another_pool_wait_for_the_erase() {
    for after in [String::new(), named_pool("example.com/plain", &at(A))] {
        let node = held(|_| {});
        let erasing = node
            .kernel
            .trap_op(Fault::Block, |op| matches!(op, Op::Drive { request: DriveRequest::Erase(_), .. }));
        node.reload(&after);
        node.report_all_free_until("the erase to begin", || erasing.hits() > 0);
        assert!(
            node.status()
                .pending
                .iter()
                .any(|step| step.action == "withdraw" && step.waiting_for() == "its erase")
        );
        assert_eq!(node.kernel.driver(A), VFIO);
        drop(erasing);
        node.report_all_free_until("the drive to leave its pool", || node.units(POOL).is_empty());
        assert!(!node.kernel.drive(OWN, has_secret));
        wait_until("the udev rules to go", || udev_rules(&node).is_empty());
    }
}

#[test]
fn p10_a_drive_whose_erase_has_failed_is_not_given_back() {
    let node = held(|drive| drive.flaw = Some(pcie_fake::Flaw::ErasesNothing));
    node.reload("");
    end_and_await(&node, A, "quarantined");
    assert_eq!(node.kernel.driver(A), VFIO);
    node.ctl(&format!("uncordon {A} --skip")).exits(0);
    node.report_all_free_until("the host to get it", || node.kernel.driver(A) == "nvme");
}

#[test]
fn p10_once_wipe_is_removed_under_a_holder_an_operator_decides() {
    for (flag, kept) in [("", false), (" --skip", true)] {
        let node = held(|_| {});
        node.apply(&pool(&at(A)));
        assert_mentions(
            &end_and_await(&node, A, "quarantined").reason,
            &["pod default/pod-1", "no `wipe` any more"],
        );
        assert!(node.kernel.drive(OWN, is_whole));
        node.ctl(&format!("uncordon {A}{flag}"));
        node.prepare(2, &[A]).unwrap();
        assert_eq!(node.kernel.drive(OWN, has_secret), kept);
    }
}

#[test]
fn p10_wipe_that_is_added_under_a_holder_erases_after_it_and_not_before() {
    let node = two_drives(fill);
    node.configure(&pool(&at(A)));
    let node = node.with_kubelet();
    let holder = node.run_pod("holder", POOL, &[A]);
    node.apply(&config());
    node.kernel.close(holder.pid);
    node.kubelet.prestart(&holder.pod).unwrap();
    assert!(node.kernel.drive(OWN, is_whole));
    node.end_pod(&holder);
    wait_until("the erase", || !node.kernel.drive(OWN, has_secret));
    node.wait_state(A, "free");
}

#[test]
fn p10_a_force_deleted_pod_keeps_its_data_until_its_last_process_has_ended() {
    let node = two_drives(fill).with_kubelet();
    let holder = node.run_pod("holder", POOL, &[A]);
    node.kernel.close(holder.pid);
    node.delete_pod(&holder.pod);
    node.wait_state(A, "releasing");
    node.wait_healthy(POOL, &NONE);
    assert!(node.kernel.drive(OWN, is_whole));
    node.kernel.exit(holder.pid);
    node.wait_healthy(POOL, &[A]);
    assert!(!node.kernel.drive(OWN, has_secret));
}

#[test]
fn p10_forget_erases_nothing_and_a_pod_that_is_still_there_gets_its_drive_back() {
    let node = held(|_| {});
    node.ctl(&format!("forget {A}")).exits(0);
    assert_mentions(&node.wait_state(A, "quarantined").reason, &["its lease was forgotten"]);
    node.prepare(2, &[A]).unwrap_err();
    node.report(&[(1, A)]).unwrap();
    wait_until("its lease", || node.lessee(A).is_some());
    node.ctl(&format!("uncordon {A}")).exits(0);
    node.prepare(1, &[A]).unwrap();
    assert!(node.kernel.drive(OWN, is_whole));
    node.prepare(2, &[A]).unwrap();
    assert!(!node.kernel.drive(OWN, has_secret));
}

#[test]
fn p10_a_sandbox_that_opens_the_drive_before_the_erase_is_not_let_start() {
    let node = held(|_| {});
    let sandbox = node.kernel.spawn_in_pod(&uid(2));
    node.kernel.open_group(sandbox, node.kernel.group(A)).unwrap();
    assert_mentions(node.prepare(2, &[A]).unwrap_err().message(), &["delete this pod"]);
    assert!(node.kernel.drive(OWN, is_whole));
    node.kernel.exit(sandbox);
    end_and_await(&node, A, "free");
    assert!(!node.kernel.drive(OWN, has_secret));
}

#[test]
fn p10_a_claim_keeps_its_data_for_as_long_as_it_is_allocated() {
    let node = two_drives(|_| {});
    node.configure(&(config() + "serve = \"dra\""));
    let node = node.with_agent();
    let claim = Tenant { claim: Some("scratch".into()), ..tenant(1) };
    let prepare = || {
        let units = Some(Units { pool: POOL.into(), ids: vec![A.into()] });
        let request = PrepareRequest { units, tenant: Some(claim.clone()), saved_nodes: Vec::new() };
        node.call(async |agent| agent.prepare(request).await).unwrap();
    };
    let unprepare =
        || node.call(async |agent| agent.release(ReleaseRequest { claim_uid: uid(1) }).await).unwrap();
    let report = |allocated: bool| {
        let holding = Holding { resource: POOL.into(), id: A.into(), tenant: Some(claim.clone()) };
        let (holdings, serve) = (Vec::from_iter(allocated.then_some(holding)), Serve::Dra.into());
        let report = Report { serve, began_ns: now_ns(), complete: true, holdings, ..Report::default() };
        node.call(async |agent| agent.report_holders(report).await).unwrap();
    };
    prepare();
    node.kernel.drive(OWN, fill);
    unprepare();
    wait_until("the claim to be reserved again", || {
        report(true);
        node.holders().iter().any(|holder| holder.state == "reserved")
    });
    prepare();
    assert!(node.kernel.drive(OWN, is_whole));
    unprepare();
    wait_until("the erase", || {
        report(false);
        !node.kernel.drive(OWN, has_secret)
    });
}
