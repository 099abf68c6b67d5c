//! Which stored record belongs to a drive, which may have moved.

use pcie_vfio::Address;

use super::Host;
use crate::model::{DriveRecord, Fingerprint, FunctionRecord, OwedErase, UnitRecord};

/// With its key. Of two ports of one drive, only the one that was seen first has it.
pub(crate) fn drive_record<'a>(host: Host<'a>, drive: &Fingerprint) -> Option<(u64, &'a DriveRecord)> {
    let is_own = |record: &DriveRecord| {
        let home = record.fingerprint.address;
        let still_home = |there: &FunctionRecord| there.fingerprint.is(drive) && is_identified(host, home);
        record.fingerprint.is(drive)
            && (home == drive.address || !host.records.functions.get(&home).is_some_and(|it| still_home(it)))
    };
    let own = host.records.drives.iter().map(|(key, record)| (*key, &**record)).filter(|(_, it)| is_own(it));
    own.min_by_key(|(_, record)| record.owed.is_none())
}

pub(crate) fn owed_erase<'a>(host: Host<'a>, drive: &Fingerprint) -> Option<&'a OwedErase> {
    drive_record(host, drive)?.1.owed.as_ref()
}

/// Whether it is a drive that is yet to be erased.
pub(crate) fn holds_data(host: Host<'_>, unit: &UnitRecord) -> bool {
    owed_erase(host, &unit.functions[0]).is_some()
}

/// Whether the function at that address is known to be the one that is remembered there.
pub(crate) fn is_identified(Host { inventory, records }: Host<'_>, address: Address) -> bool {
    let record = records.functions.get(&address).filter(|_| inventory.has(address));
    record.is_some_and(|it| {
        !it.fingerprint.needs_host_driver() || it.identified.as_ref() == Some(&inventory.boot)
    })
}
