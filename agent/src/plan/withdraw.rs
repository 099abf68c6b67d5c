//! Taking a unit away: when that is wanted, and when it is safe.

use std::time::Duration;

use pcie_vfio::Address;

use super::hardware::Hardware;
use super::pass::{Pass, openers};
use super::{Depth, Verdict};
use crate::model::{Moment, NetdevPlace, Serve, UnitRecord};

/// The kubelet may have picked the unit just before it saw it unhealthy, and call Allocate just after.
const PICK_TO_ALLOCATE: Duration = Duration::from_millis(200);

pub(super) enum Departure {
    Now,
    /// A look that waits for nobody is under way.
    Checking,
    WaitsFor(String),
}

impl Pass<'_> {
    /// Why the unit has to go, reading on from "take it out of its pool". A rule that does not fit
    /// the host is no reason.
    pub(super) fn reason_to_leave(
        &self,
        id: Address,
        unit: &UnitRecord,
        hardware: &Hardware,
    ) -> Option<String> {
        let vf = unit.functions[0].vf;
        if let Some(vf) =
            vf.filter(|vf| self.resizing.contains_key(&vf.parent) && self.facts.functions.contains_key(&id))
        {
            return Some(format!("to change the VF count of {}", vf.parent));
        }
        let lost = matches!(hardware, Hardware::Lost(_));
        for (rule, verdict) in unit.addresses().filter_map(|address| self.layout.named.get(&address)) {
            let want = match verdict {
                Verdict::Wanted(wanted) => (*wanted, &self.layout.wants[wanted]),
                Verdict::Contested => return None,
                Verdict::Excluded | Verdict::Bridge => continue,
            };
            let home = &self.config.rules[*rule].home;
            return match want {
                (_, want) if want.refusal.is_some() => None,
                _ if !home.is_like(&unit.home) => Some(format!("to move it to {home}")),
                (wanted, want)
                    if wanted != id || lost || !want.functions.iter().copied().eq(unit.addresses()) =>
                {
                    Some("to take its hardware as it is now".into())
                }
                _ => None,
            };
        }
        // A rule cannot match what is not there, so it stays until it is back or forgotten.
        let resized_away = vf.is_some_and(|vf| lost && self.layout.pfs.contains_key(&vf.parent));
        let absent = lost || !self.facts.functions.get(&id).is_some_and(|function| function.readable);
        let stays = !resized_away
            && (self.layout.idle.contains(&unit.home)
                || (absent && self.layout.rules.contains_key(&unit.home)));
        (!stays).then(|| {
            let found = self.world.state.functions.get(&id).and_then(|record| record.found.as_ref());
            match found.filter(|_| !absent).map(|found| &found.driver) {
                Some(Some(driver)) => format!("to give it back to {driver}"),
                Some(None) => "to give it back to the host".into(),
                None => "since it is wanted no more".into(),
            }
        })
    }

    pub(super) fn departure(&mut self, id: Address, unit: &UnitRecord, hardware: &Hardware) -> Departure {
        let now = self.world.now;
        let withdrawn = *self.world.live(id).withdrawn.get_or_insert(now);
        if let Some(lease) = &unit.lease {
            self.plan.outlook.wants_reports.insert(lease.tenant.serve());
            return Departure::WaitsFor(lease.tenant.to_string());
        }
        let since = match unit
            .home
            .pool()
            .map(|(_, serve)| (serve, self.unoffered_since(id, unit, serve, withdrawn)))
        {
            None => withdrawn,
            Some((_, Some(since))) => since,
            Some((serve, None)) => {
                self.plan.outlook.wants_reports.insert(serve);
                let (who, server) = match serve {
                    Serve::DevicePlugin => ("the kubelet", "pcie-shim"),
                    Serve::Dra => ("the API server", "pcie-dra"),
                };
                return Departure::WaitsFor(
                    match self.world.report(serve).is_some_and(|report| report.complete) {
                        true => format!("{who} to show that no pod has it"),
                        false => format!(
                            "{who} and {server} to answer; if they are gone for good, run `agentctl forget {id}`"
                        ),
                    },
                );
            }
        };
        if let Some(work) = self.busy(unit.addresses()) {
            return Departure::WaitsFor(format!("the kernel to {work}"));
        }
        if matches!(hardware, Hardware::Lost(_)) {
            return Departure::Now;
        }
        let fresh = self.presence(id, unit, since, Depth::Thorough);
        let last = self.world.units[&id].seen.as_ref().map(|seen| &seen.presence);
        match last {
            Some(presence) if presence.open => Departure::WaitsFor(openers(presence)),
            Some(presence) if presence.netdev != NetdevPlace::Host => {
                Departure::WaitsFor("its interface to come back to the host".into())
            }
            _ if fresh.is_some() => Departure::Now,
            _ => Departure::Checking,
        }
    }

    /// Since when no pod has it or can be given it.
    fn unoffered_since(
        &mut self,
        id: Address,
        unit: &UnitRecord,
        serve: Serve,
        withdrawn: Moment,
    ) -> Option<Moment> {
        let now = self.world.now;
        let connected = self.world.servers.contains_key(&serve);
        let report = self.world.report(serve).filter(|report| report.began > withdrawn).cloned();
        if !unit.offered {
            // A report would have shown it registered by now.
            return (!connected || report.is_some()).then_some(withdrawn);
        }
        let (report, live) = (report?, self.world.live(id));
        if !report.complete || !report.withheld.contains(&id) {
            live.withheld = None;
            return None;
        }
        let withheld = *live.withheld.get_or_insert(now);
        let since = (withheld + PICK_TO_ALLOCATE).max(live.last_given());
        report.shows_free(id, since).then_some(since)
    }
}
