//! The one owner of the state, and the threads that do its I/O.

mod batch;
mod lookout;
mod owner;
mod publisher;
#[cfg(feature = "stepped")]
pub(crate) mod stepped;
mod threads;

use std::sync::Arc;

use pcie_vfio::{Address, Kernel, Root};
pub(crate) use threads::{Inbox, start};

use crate::gate::Gate;
use crate::plan::{Fault, Order};
use crate::{apply, observe};

struct Helpers {
    kernel: Arc<dyn Kernel>,
    gate: Arc<Gate>,
}

impl apply::Helpers for Helpers {
    fn root(&self) -> &Root {
        self.kernel.root()
    }

    fn recheck(&self, order: &Order) -> Result<Vec<(Address, String)>, Fault> {
        observe::recheck(&*self.kernel, order)
    }

    fn allocated_since(&self, id: Address, order: &Order) -> bool {
        self.gate.marked_since(id, order.at)
    }
}
