//! Looks at the host. Nothing here writes, takes a device's lock or opens a device.

mod presence;
mod pulse;
mod recheck;
mod survey;
mod uses;

pub(crate) use presence::answer;
pub(crate) use pulse::PulseTaker;
pub(crate) use recheck::recheck;
pub(crate) use survey::{Scope, Surveyor};

use crate::model::{Moment, Presence};
use crate::plan::{Ask, Fault, Looks, Order};

impl Looks for std::sync::Arc<dyn pcie_vfio::Kernel> {
    fn presences(&self, asks: &[Ask], began: Moment) -> Vec<Presence> {
        answer(&**self, asks, began)
    }

    fn recheck(&self, order: &Order) -> Result<(), Fault> {
        recheck(&**self, order).map(drop)
    }
}
