//! The lease's transitions, and the corners that a model kubelet does not reach.

use super::rules::{Ending, Next, Situation};
use crate::device::{Readiness, ResetPlan};
use crate::model::*;

const POOL: &str = "example.com/vf";

fn pod(uid: &str) -> Tenant {
    let pods = vec![Pod { uid: Uid(uid.into()), name: None, containers: Default::default() }];
    Tenant { uid: Uid(uid.into()), namespace: None, claim: None, pods }
}

fn claim(uid: &str, of: &str) -> Tenant {
    Tenant { uid: Uid(uid.into()), claim: Some(uid.into()), ..pod(of) }
}

fn open_in(pod: Option<&str>) -> Usage {
    let process = Process { pid: 7, command: "qemu".into(), pod: pod.map(|pod| Uid(pod.into())) };
    Usage { open: true, processes: vec![process], ..Usage::default() }
}

/// A dirty unit, closed, in a pool with no hooks.
struct Case {
    unit: UnitRecord,
    settings: PoolSettings,
    readiness: Readiness,
    usage: Usage,
    dropped: bool,
    boot: BootId,
    holding: Option<Holding>,
}

impl Case {
    fn new(tenant: Tenant, stage: Option<Stage>) -> Self {
        let assignment = Assignment::Pool {
            name: PoolName::parse(POOL).unwrap(),
            serve: tenant.serve(),
            kind: Kind::VfioPci,
        };
        let lease = stage.map(|stage| Lease::new(tenant, POOL.into(), 0, stage, false).into());
        let (functions, inherited, chowned, settings, usage, dropped, boot, holding) = Default::default();
        let reset_state = ResetState::Used(BootId::default());
        let unit = UnitRecord {
            assignment,
            functions,
            companions: Vec::new(),
            offered: true,
            inherited,
            chowned,
            reset_state,
            lease,
        };
        Self { unit, settings, readiness: Readiness::Ready, usage, dropped, boot, holding }
    }

    fn at(stage: Stage) -> Self {
        Self::new(pod("a"), Some(stage))
    }

    fn with_hooks(mut self) -> Self {
        (self.settings.prepare, self.settings.release) = (vec!["/prepare".into()], vec!["/wipe".into()]);
        self
    }

    fn clean(mut self) -> Self {
        self.unit.reset_state = ResetState::Clean(BootId::default());
        self
    }

    #[track_caller]
    fn expect(&self, request: Option<Tenant>, next: Next<'_>) {
        let situation = Situation {
            boot: &self.boot,
            unit: &self.unit,
            settings: &self.settings,
            readiness: &self.readiness,
            quarantine: None,
            reset: ResetPlan::Functions(Vec::new()),
            lacks_reset: None,
            moved_to_vfio: None,
            request: request.as_ref(),
            obstacle: None,
            reported: self.holding.as_ref(),
            dropped: self.dropped,
            quick_check: Some(&self.usage),
            full_check: Some(&self.usage),
        };
        assert_eq!(situation.next(), next, "{:?} {request:?}", self.unit.lease);
    }
}

#[test]
fn transitions() {
    let (active, holding) =
        (|| Stage::Active(BootId::default()), Holding { resource: POOL.into(), tenant: pod("a") });
    let (own, other) = (|| Some(pod("a")), || Some(pod("b")));
    for (case, request, next) in [
        (Case::new(pod("a"), None), None, Next::Rest),
        (Case { holding: Some(holding.clone()), ..Case::new(pod("a"), None) }, None, Next::Reserve(&holding)),
        (Case::new(pod("a"), None), own(), Next::Start),
        (Case::at(Stage::Reserved), own(), Next::Start),
        (Case { dropped: true, ..Case::at(Stage::Reserved).with_hooks() }, None, Next::End(Ending::Dirty)),
        (
            Case { dropped: true, ..Case::new(claim("c", "a"), Some(Stage::Reserved)) },
            None,
            Next::End(Ending::Untouched),
        ),
        (Case::at(Stage::Preparing).with_hooks(), own(), Next::Reset),
        (Case::at(Stage::Preparing).with_hooks().clean(), own(), Next::Hook(HookKind::Prepare)),
        (Case::at(Stage::Preparing).clean(), own(), Next::Enter(active())),
        (Case::at(active()), own(), Next::Grant),
        (Case::at(active()), None, Next::Rest),
        (Case::at(Stage::Active(BootId("earlier".into()))), own(), Next::Reset),
        (Case { dropped: true, ..Case::at(active()) }, None, Next::Enter(Stage::ReleaseHookDue)),
        (Case::at(active()), other(), Next::Enter(Stage::ReleaseHookDue)),
        (Case::at(Stage::Unprepared), None, Next::Enter(Stage::ReleaseHookDue)),
        (Case::at(Stage::ReleaseHookDue).with_hooks(), other(), Next::Hook(HookKind::Release)),
        (Case::at(Stage::ReleaseHookDue), None, Next::Reset),
        (Case::at(Stage::ResetDue).with_hooks(), None, Next::Reset),
    ] {
        case.expect(request, next);
    }
}

#[test]
fn p3_a_unit_that_the_pods_own_sandbox_has_open_is_not_reset_under_it() {
    let mut case = Case { usage: open_in(Some("a")), ..Case::at(Stage::Preparing) };
    case.expect(Some(pod("a")), Next::Enter(Stage::Active(BootId::default())));
    case.usage = open_in(None);
    case.expect(Some(pod("a")), Next::Wait(Wait::Close(Holder::openers(&case.usage)), Some(Depth::Quick)));
}

#[test]
fn p3_a_release_hook_never_runs_under_the_next_pods_sandbox() {
    let case = |stage| Case { usage: open_in(Some("b")), ..Case::at(stage) };
    case(Stage::Preparing).expect(Some(pod("b")), Next::Enter(Stage::ReleaseHookDue));
    case(Stage::Preparing).with_hooks().expect(Some(pod("b")), Next::Refuse(Reason::OpenedBeforeRelease));
    case(Stage::ReleaseHookDue)
        .with_hooks()
        .expect(Some(pod("b")), Next::Refuse(Reason::OpenedBeforeRelease));
    case(Stage::ResetDue).with_hooks().expect(Some(pod("b")), Next::End(Ending::Dirty));
}

#[test]
fn p3_a_lease_from_a_lagging_copy_ends_only_for_a_request_or_once_the_unit_is_shown_free() {
    let mut case = Case::at(Stage::Active(BootId::default()));
    case.unit.inherited = true;
    case.expect(None, Next::Rest);
    case.dropped = true;
    case.expect(None, Next::Wait(Wait::Report(Serve::DevicePlugin), None));
    case.expect(Some(pod("b")), Next::Enter(Stage::ReleaseHookDue));
    case.unit.inherited = false;
    case.expect(None, Next::Enter(Stage::ReleaseHookDue));
}

#[test]
fn p3_a_request_does_not_end_another_plugins_lease_or_a_claims() {
    let mut foreign = Case::at(Stage::Preparing);
    foreign.unit.lease.as_mut().unwrap().resource = "other.io/vf".into();
    let claimed = Case::new(claim("c", "a"), Some(Stage::Preparing));
    for (mut case, holder, request) in
        [(foreign, pod("a"), pod("b")), (claimed, claim("c", "a"), claim("d", "b"))]
    {
        case.expect(Some(request.clone()), Next::Wait(Wait::OtherTenant(holder), None));
        case.dropped = true;
        case.expect(Some(request), Next::Enter(Stage::ReleaseHookDue));
    }
}

#[test]
fn p3_a_claim_that_is_prepared_again_waits_for_its_last_pod() {
    let mut case = Case::new(claim("c", "a"), Some(Stage::Unprepared));
    case.usage.alive = vec![Uid("a".into())];
    case.expect(Some(claim("c", "b")), Next::Wait(Wait::Exit(claim("c", "a")), Some(Depth::Pods)));
}

#[test]
fn p3_a_netdev_must_be_back_or_with_the_next_pod() {
    let mut case = Case::at(Stage::Preparing);
    case.usage.netdev = NetdevPlace::Elsewhere;
    case.expect(Some(pod("b")), Next::Wait(Wait::Interface, Some(Depth::Pods)));
    case.usage.netdev = NetdevPlace::Pod(Uid("b".into()));
    case.expect(Some(pod("b")), Next::Enter(Stage::ReleaseHookDue));
}

#[test]
fn p2_other_hardware_gets_neither_the_pod_nor_its_hook_nor_a_reset() {
    let case = |stage| Case { readiness: Readiness::Lost(Reason::HasVfs), ..Case::at(stage) };
    case(Stage::Active(BootId::default())).expect(Some(pod("a")), Next::Refuse(Reason::HasVfs));
    case(Stage::ReleaseHookDue).expect(None, Next::End(Ending::Dirty));
    case(Stage::ReleaseHookDue).with_hooks().expect(None, Next::End(Ending::HookMissed));
}
