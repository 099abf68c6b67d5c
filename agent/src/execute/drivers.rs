//! Changes of driver. Each is read back, since the kernel reports success for much that failed.

use pcie_vfio::{Address, Driver, Op, Reply, sysfs};

use super::Executor;
use crate::device::Restore;
use crate::job::{JobOutput, JobResult};
use crate::model::{Cause, JobError};

pub(super) fn read_override(
    executor: &mut Executor<'_>,
    address: Address,
) -> Result<Option<Driver>, JobError> {
    match executor.op(Op::ReadOverride { address })? {
        Reply::Override(driver) => Ok(driver),
        other => unreachable!("reading an override gives no {other:?}"),
    }
}

pub(super) fn take(executor: &mut Executor<'_>, moves: &[(Address, Driver)], undo: &[Restore]) -> JobResult {
    let taken = moves.iter().try_for_each(|(address, driver)| {
        // The override first, so that nothing else can bind it in between.
        executor.op(Op::SetOverride { address: *address, driver: Some(driver.clone()) })?;
        unbind(executor, *address)?;
        bind(executor, *address, driver)
    });
    taken.map_err(|cause| executor.undo(cause, |executor| give_back(executor, undo)))?;
    Ok(JobOutput::Changed)
}

pub(super) fn reset_unbound(executor: &mut Executor<'_>, restore: &Restore) -> JobResult {
    unbind(executor, restore.address)?;
    match super::resets::functions(executor, &[restore.address]) {
        Ok(_) => put_back(executor, restore).map(|_| JobOutput::Changed),
        Err(cause) => Err(executor.undo(cause, |executor| put_back(executor, restore))),
    }
}

/// Gives back as many as it can, and fails with the first that it could not.
pub(super) fn give_back(executor: &mut Executor<'_>, restores: &[Restore]) -> JobResult {
    let mut result = Ok(JobOutput::Unchanged);
    for restore in restores {
        match put_back(executor, restore) {
            Err(stuck @ JobError::Stuck(_)) => return Err(stuck),
            Err(error) => result = result.and(Err(error)),
            Ok(changed) => result = result.map(|done| if changed { JobOutput::Changed } else { done }),
        }
    }
    result
}

/// Returns whether it wrote anything.
fn put_back(executor: &mut Executor<'_>, restore: &Restore) -> Result<bool, JobError> {
    let (&Restore { address, ref original, pin }, root) = (restore, executor.kernel.root());
    let set_override = |driver: &Option<Driver>| Op::SetOverride { address, driver: driver.clone() };
    if sysfs::driver_of(root, address).is_some_and(|driver| !driver.is_vfio()) {
        let differs = read_override(executor, address)? != original.driver_override;
        differs.then(|| executor.op(set_override(&original.driver_override))).transpose()?;
        return Ok(differs);
    }
    // An override makes a driver take hardware that it does not know, so it is the last resort.
    let driver = original.driver.as_ref().filter(|driver| root.has_driver(driver));
    let pinned = driver.filter(|_| pin).cloned();
    // In this order, so that a crash leaves no function on VFIO whose override would let the host's driver have it.
    unbind(executor, address)?;
    executor.op(set_override(if pinned.is_some() { &pinned } else { &original.driver_override }))?;
    match driver {
        Some(driver) => bind(executor, address, driver)?,
        None if original.reprobe || original.driver.is_some() => drop(executor.op(Op::Reprobe { address })?),
        None => {}
    }
    if pinned.is_some() {
        executor.op(set_override(&original.driver_override))?;
    }
    match original.driver.as_ref().filter(|_| sysfs::driver_of(root, address).is_none()) {
        Some(driver) => Err(JobError::Failed(Cause::DriverMissing(driver.clone()))),
        None => Ok(true),
    }
}

pub(super) fn unbind(executor: &mut Executor<'_>, address: Address) -> Result<(), JobError> {
    let root = executor.kernel.root();
    let Some(driver) = sysfs::driver_of(root, address) else { return Ok(()) };
    let op = Op::Unbind { address, driver: driver.clone() };
    match executor.try_op(&op)? {
        _ if sysfs::driver_of(root, address).as_ref() != Some(&driver) => Ok(()),
        Err(cause) => Err(JobError::Failed(cause)),
        Ok(_) => Err(JobError::Failed(Cause::StillBound(op))),
    }
}

/// A module that loads meanwhile may probe first, and then EBUSY means success.
fn bind(executor: &mut Executor<'_>, address: Address, driver: &Driver) -> Result<(), JobError> {
    let op = Op::Bind { address, driver: driver.clone() };
    match executor.try_op(&op)? {
        _ if sysfs::driver_of(executor.kernel.root(), address).as_ref() == Some(driver) => Ok(()),
        Err(cause) => Err(JobError::Failed(cause)),
        Ok(_) => Err(JobError::Failed(Cause::NotBound(op))),
    }
}
