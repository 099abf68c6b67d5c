//! Runs orders side by side. Threads and their workers exist only while there is work.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::worker::Worker;
use super::{Helpers, Task, Trouble};
use crate::plan::{Done, Fault, Idle, Order, Work};

const USUAL_DEADLINE: Duration = Duration::from_secs(30);

type Finished = dyn Fn(&Order, Result<Done, Fault>) + Send + Sync;

/// Containers wait for resets and hooks, so those never queue behind changes of the config.
pub(crate) struct Lanes {
    setup: Arc<Lane>,
    leases: Arc<Lane>,
    /// VFs with no driver to let go of them bind in less time than a worker takes to start.
    new_vfs: Arc<Lane>,
}

struct Lane {
    /// The orders that wait, and how many more threads may be started.
    queue: Mutex<(VecDeque<Arc<Order>>, usize)>,
    helpers: Arc<dyn Helpers>,
    finished: Arc<Finished>,
    deadline: Duration,
}

impl Lanes {
    /// `PCIE_OP_TIMEOUT` says how long the kernel may take over one op.
    pub(crate) fn new(helpers: Arc<dyn Helpers>, finished: Arc<Finished>) -> Self {
        let deadline =
            std::env::var("PCIE_OP_TIMEOUT").ok().and_then(|text| humantime::parse_duration(&text).ok());
        let deadline = deadline.filter(|deadline| !deadline.is_zero()).unwrap_or(USUAL_DEADLINE);
        let lane = |width| {
            let queue = Mutex::new((VecDeque::new(), width));
            Arc::new(Lane { queue, helpers: helpers.clone(), finished: finished.clone(), deadline })
        };
        Self { setup: lane(8), leases: lane(32), new_vfs: lane(2) }
    }

    pub(crate) fn start(&self, order: Arc<Order>) {
        let new_vf = |idle: &Idle| idle.function.vf.is_some() && idle.function.driver.is_none();
        let lane = match order.work {
            Work::Reset(_) | Work::Hook(..) => &self.leases,
            Work::Take { .. } if order.idle.iter().all(new_vf) => &self.new_vfs,
            _ => &self.setup,
        };
        let (waiting, spare) = &mut *lane.queue.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.push_back(order);
        if *spare > 0 {
            *spare -= 1;
            let lane = lane.clone();
            std::thread::Builder::new()
                .name("job".into())
                .spawn(move || lane.drain())
                .expect("a thread can be started");
        }
    }
}

impl Lane {
    fn next(&self) -> Option<Arc<Order>> {
        let (waiting, spare) = &mut *self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let next = waiting.pop_front();
        *spare += usize::from(next.is_none());
        next
    }

    fn drain(&self) {
        let mut worker = None;
        while let Some(order) = self.next() {
            let mut hand = |address, task: &Task| {
                let mut own = worker
                    .take()
                    .map_or_else(Worker::spawn, Ok)
                    .map_err(|error| Trouble::Worker(error.to_string()))?;
                match own.perform(address, task, task.deadline(self.deadline)) {
                    Ok(result) => {
                        worker = Some(own);
                        result
                    }
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                        Err(Trouble::Overdue)
                    }
                    Err(error) => Err(Trouble::Worker(error.to_string())),
                }
            };
            (self.finished)(&order, super::run(&order, &*self.helpers, &mut hand));
        }
    }
}
