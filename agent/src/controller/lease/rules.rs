//! What comes next for one unit's lease, as a pure function of how things stand.

use pcie_vfio::{Address, Driver};

use crate::device::{Obstacle, Readiness, ResetPlan};
use crate::model::*;

#[derive(Clone)]
pub(super) struct Situation<'a> {
    pub(super) boot: &'a BootId,
    pub(super) unit: &'a UnitRecord,
    pub(super) settings: &'a PoolSettings,
    pub(super) readiness: &'a Readiness,
    pub(super) quarantine: Option<String>,
    pub(super) reset: ResetPlan,
    /// The function that keeps its pool from having the reset that it requires.
    pub(super) lacks_reset: Option<Address>,
    /// It belongs on its host driver and is on this VFIO driver, where Kata puts it for a sandbox.
    pub(super) moved_to_vfio: Option<Driver>,
    /// The tenant of a container that waits to start.
    pub(super) request: Option<&'a Tenant>,
    /// What keeps that tenant from a drive.
    pub(super) obstacle: Option<Obstacle>,
    /// A holder that a report names, begun since the lease last changed.
    pub(super) reported: Option<&'a Holding>,
    /// A complete report, begun since then, no longer gives it to the lease's tenant.
    pub(super) dropped: bool,
    /// Checked since the request, at [`Depth::Quick`] or deeper.
    pub(super) quick_check: Option<&'a Usage>,
    /// Checked since the request and the drop, at [`Depth::Pods`].
    pub(super) full_check: Option<&'a Usage>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Next<'a> {
    Rest,
    Check(Depth),
    /// For this, which a check at that depth will show to have ended.
    Wait(Wait, Option<Depth>),
    Reserve(&'a Holding),
    /// The tenant that asks takes the unit, or takes up its reservation.
    Start,
    Reset,
    Hook(HookKind),
    Enter(Stage),
    End(Ending),
    Grant,
    Refuse(Reason),
}

#[derive(Debug, PartialEq)]
pub(super) enum Ending {
    Untouched,
    /// The next holder's start must reset it, if its pool asks for that.
    Dirty,
    /// The hardware was not there for the `release` hook.
    HookMissed,
}

impl<'a> Situation<'a> {
    pub(super) fn next(&self) -> Next<'a> {
        let ours = |resource: &str, tenant: &Tenant| self.unit.assignment.is_pool(resource, tenant.serve());
        let Some(lease) = &self.unit.lease else {
            return match (self.reported, self.request) {
                // The kubelet does not know that two resource names stand for one device.
                (Some(holding), Some(_)) if !ours(&holding.resource, &holding.tenant) => {
                    Next::Reserve(holding)
                }
                (_, Some(_)) => self.ready_to_start().map_or_else(|obstacle| obstacle, |_| Next::Start),
                (Some(holding), None) => Next::Reserve(holding),
                (None, None) => Next::Rest,
            };
        };
        // A lease from a lagging copy may have a successor that runs already. One that has yet to start will ask.
        if self.unit.inherited
            && self.request.is_none()
            && (self.dropped || !lease.stage.is_held())
            && let Some((_, serve)) = self.unit.assignment.pool()
        {
            return Next::Wait(Wait::Report(serve), None);
        }
        match self.request {
            _ if lease.stage.is_cleaning() => self.clean_up(lease),
            _ if lease.stage == Stage::Unprepared => self.await_exit(lease),
            Some(tenant) if tenant.uid == lease.tenant.uid => {
                self.ready_to_start().map_or_else(|obstacle| obstacle, |usage| self.prepare(lease, usage))
            }
            _ if self.dropped => self.await_exit(lease),
            None => Next::Rest,
            // The kubelet gives a pool's unit to one pod at a time, so a request for it means that
            // it has dropped the last. It says nothing of a claim, or of a pod that has it by another name.
            Some(tenant)
                if self.unit.is_one_device_to_kubelet(tenant) && ours(&lease.resource, &lease.tenant) =>
            {
                self.await_exit(lease)
            }
            Some(_) => Next::Wait(Wait::OtherTenant(lease.tenant.clone()), None),
        }
    }

    /// The error is what keeps any container from starting.
    fn ready_to_start(&self) -> Result<&'a Usage, Next<'a>> {
        Err(match (self.readiness, &self.quarantine, self.lacks_reset, self.quick_check) {
            (Readiness::Lost(why), ..) => Next::Refuse(why.clone()),
            (_, Some(why), ..) => Next::Refuse(Reason::Quarantined(why.clone())),
            (Readiness::Broken(why) | Readiness::Unbound(why), ..) => Next::Refuse(why.clone()),
            (Readiness::Repairing(why), ..) => Next::Wait(Wait::Repair(why.clone()), None),
            (_, _, Some(address), _) => Next::Refuse(Reason::NoReset(address)),
            (.., None) => Next::Check(Depth::Quick),
            (.., Some(usage)) if usage.inventory_is_stale => Next::Wait(Wait::Scan, Some(Depth::Quick)),
            (.., Some(usage)) => match self.obstacle.clone() {
                Some(Obstacle::Wait(Wait::Erase))
                    if self.request.is_some_and(|it| it.is_only_opener(usage)) =>
                {
                    Next::Refuse(Reason::OpenedBeforeErase)
                }
                Some(Obstacle::Wait(wait)) => Next::Wait(wait, None),
                Some(Obstacle::Refuse(why)) => Next::Refuse(why),
                None => return Ok(usage),
            },
        })
    }

    fn prepare(&self, lease: &Lease, usage: &Usage) -> Next<'a> {
        let (active, own_open) = (Stage::Active(self.boot.clone()), lease.tenant.is_only_opener(usage));
        if lease.stage == Stage::Reserved {
            return Next::Start;
        } else if lease.stage == active {
            return Next::Grant;
        } else if let Some(driver) = self.moved_to_vfio.clone().filter(|_| !own_open) {
            return Next::Refuse(Reason::OnVfio(driver));
        }
        // Kata opens a cold-plugged device for the sandbox, before any container starts. VFIO has
        // reset it then, and another reset would pull it from under the guest.
        if usage.open && !lease.adopted && !own_open {
            return Next::Wait(Wait::Close(Holder::openers(usage)), Some(Depth::Quick));
        }
        if self.is_dirty() && self.reset != ResetPlan::None && !lease.adopted && !usage.open {
            return match (&usage.netdev, &self.reset) {
                (NetdevPlace::Elsewhere, _) => Next::Wait(Wait::Interface, Some(Depth::Quick)),
                (NetdevPlace::Pod(_) | NetdevPlace::Sandbox, ResetPlan::Unbound(_)) => {
                    Next::Refuse(Reason::TakenBeforeReset)
                }
                _ => Next::Reset,
            };
        }
        if self.settings.prepare.is_empty() { Next::Enter(active) } else { Next::Hook(HookKind::Prepare) }
    }

    /// A host driver resets its device when it binds, so there only a known holder counts.
    fn is_dirty(&self) -> bool {
        match &self.unit.reset_state {
            ResetState::Clean(boot) if boot == self.boot => false,
            ResetState::Used(boot) if boot == self.boot => true,
            ResetState::Failed => true,
            _ => self.unit.assignment.kind().has_vfio_nodes(),
        }
    }

    /// The kubelet drops a force-deleted pod at once, while its processes may run on for long.
    fn await_exit(&self, lease: &Lease) -> Next<'a> {
        let Some(usage) = self.full_check else { return Next::Check(Depth::Pods) };
        // A pod that is prepared again for its own claim is not waiting for itself.
        let asks_again =
            |uid| lease.stage == Stage::Unprepared && self.request.is_some_and(|it| it.has_pod(uid));
        if usage.alive.iter().any(|uid| lease.tenant.has_pod(uid) && !asks_again(uid)) {
            return Next::Wait(Wait::Exit(lease.tenant.clone()), Some(Depth::Pods));
        }
        self.still_taken(lease, usage).filter(|_| !self.readiness.is_lost()).unwrap_or(match lease.stage {
            Stage::Reserved if lease.tenant.serve() == Serve::Dra => Next::End(Ending::Untouched),
            // The kubelet can start a container without asking, just after its own start.
            Stage::Reserved => Next::End(Ending::Dirty),
            _ => Next::Enter(Stage::ReleaseHookDue),
        })
    }

    fn still_taken(&self, lease: &Lease, usage: &Usage) -> Option<Next<'a>> {
        let next_has_it = self.request.is_some_and(|tenant| tenant.is_only_opener(usage));
        match &usage.netdev {
            _ if next_has_it && self.hook_due(lease) => Some(Next::Refuse(Reason::OpenedBeforeRelease)),
            _ if usage.open && !next_has_it => {
                Some(Next::Wait(Wait::Close(Holder::openers(usage)), Some(Depth::Pods)))
            }
            NetdevPlace::Host => None,
            NetdevPlace::Pod(uid) if self.request.is_some_and(|tenant| tenant.has_pod(uid)) => None,
            // The kubelet has made the next pod's sandbox by the time that it asks.
            NetdevPlace::Sandbox if self.request.is_some() && lease.namespace != usage.namespace => None,
            _ => Some(Next::Wait(Wait::Interface, Some(Depth::Pods))),
        }
    }

    fn hook_due(&self, lease: &Lease) -> bool {
        !self.settings.release.is_empty() && lease.stage.owes_release()
    }

    fn clean_up(&self, lease: &Lease) -> Next<'a> {
        // Another plugin may hand it out again at any moment, and asks nobody first.
        let resets = self.reset != ResetPlan::None
            && self.unit.assignment.is_pool(&lease.resource, lease.tenant.serve());
        match (self.readiness, self.full_check) {
            (Readiness::Repairing(why), _) => Next::Wait(Wait::Repair(why.clone()), None),
            (Readiness::Ready, None) if resets || self.hook_due(lease) => Next::Check(Depth::Pods),
            (Readiness::Ready, Some(usage)) if self.hook_due(lease) => {
                self.still_taken(lease, usage).unwrap_or(Next::Hook(HookKind::Release))
            }
            (Readiness::Ready, Some(usage)) if resets && usage.inventory_is_stale => {
                Next::Wait(Wait::Scan, Some(Depth::Pods))
            }
            (Readiness::Ready, Some(usage)) if resets => {
                let too_late = usage.open
                    || (matches!(self.reset, ResetPlan::Unbound(_)) && usage.netdev != NetdevPlace::Host);
                let next = if too_late { Next::End(Ending::Dirty) } else { Next::Reset };
                self.still_taken(lease, usage).unwrap_or(next)
            }
            _ => Next::End(if self.hook_due(lease) { Ending::HookMissed } else { Ending::Dirty }),
        }
    }
}
