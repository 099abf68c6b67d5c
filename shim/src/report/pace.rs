//! How long to wait for the next report. A change in the kubelet's list of pods ends the wait.

use std::time::Duration;

use tokio::time::Instant;

const QUICK: Duration = Duration::from_millis(250);
const STEADY: Duration = Duration::from_secs(2);
const RARE: Duration = Duration::from_secs(60);
/// A report costs in proportion to its holders; this keeps the share of a core the same.
const PER_HOLDER: Duration = Duration::from_millis(80);

pub(super) struct Needs {
    /// The agent, or the end of a grace, waits for a report.
    pub urgent: bool,
    /// The last report left something open.
    pub unsettled: bool,
    pub holders: usize,
}

/// Starts quick and slows down. Make a new one whenever something happens.
#[derive(Default)]
pub(super) struct Pace {
    since: Option<Instant>,
}

impl Pace {
    pub(super) fn next(&mut self, needs: &Needs, now: Instant) -> Duration {
        let idle = match u32::try_from(needs.holders) {
            Ok(holders @ 1..) => (PER_HOLDER * holders).clamp(STEADY, RARE),
            _ => RARE,
        };
        if !needs.urgent && !needs.unsettled {
            self.since = None;
            return idle;
        }
        let lasted = now - *self.since.get_or_insert(now);
        if needs.urgent { (lasted / 16).clamp(QUICK, STEADY) } else { lasted.clamp(QUICK, idle) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_node_asks_less_often_the_more_it_costs() {
        let idle = |holders| {
            Pace::default().next(&Needs { urgent: false, unsettled: false, holders }, Instant::now())
        };
        assert_eq!([0, 1, 512, 4096].map(|holders| idle(holders).as_secs()), [60, 2, 40, 60]);
    }

    #[test]
    fn a_wait_that_lasts_slows_down() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let needs = Needs { urgent: true, unsettled: false, holders: 512 };
        let waits = [0, 3, 600].map(|seconds| pace.next(&needs, start + Duration::from_secs(seconds)));
        assert_eq!(waits, [QUICK, QUICK, STEADY]);
    }
}
