//! Partial captures of sysfs, and devices that read oddly.

use std::fs;

use crate::support::{Host, Ran, text};

fn addresses(ran: &Ran) -> Vec<String> {
    let devices = ran.json();
    devices.as_array().unwrap().iter().map(|device| device["address"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn folders_with_nothing_but_ids_are_listed() {
    let root = tempfile::tempdir().unwrap();
    let all = ["0000:3b:00.0", "10000:01:00.0"];
    for address in all {
        let dir = root.path().join("sys/bus/pci/devices").join(address);
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("vendor"), "0x8086\n").unwrap();
        fs::write(dir.join("device"), "0x10c9\n").unwrap();
        fs::write(dir.join("class"), "0x020000\n").unwrap();
    }
    let run = |args: &[&str]| Ran::of(&[args, &["--root", text(root.path())]].concat(), root.path());
    assert_eq!(addresses(&run(&["list", "-o", "json"]).exits(0)), all);
    run(&["tree"]).exits(0).says(all[1]).says("82576");
    run(&["show", "3b:00.0"]).exits(0).says("8086:10c9");
    run(&["doctor"]).exits(1).says("no device has an IOMMU group");
}

#[test]
fn any_one_file_of_a_device_may_be_missing_or_garbled() {
    const ODD: &str = "0000:10:00.0";
    let host = Host::typical();
    let mut others = addresses(&host.run(&["list", "-o", "json"]));
    others.retain(|address| address != ODD);
    let files = fs::read_dir(host.0.path("sys/bus/pci/devices").join(ODD)).unwrap();
    let files: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() > 8);
    for file in files {
        let aside = host.0.path("aside");
        fs::rename(&file, &aside).unwrap();
        for content in [None, Some(&b""[..]), Some(b"\xff\xfe -99999999999999999999\n")] {
            content.inspect(|content| fs::write(&file, content).unwrap());
            let listed = addresses(&host.run(&["list", "-o", "json"]).exits(0));
            assert!(others.iter().all(|address| listed.contains(address)), "{file:?} as {content:?}");
            host.run(&["tree"]).exits(0).says("0000:11:00.1");
        }
        fs::remove_file(&file).unwrap();
        fs::rename(&aside, &file).unwrap();
    }
}

#[test]
fn stray_entries_and_dangling_links_stop_nothing() {
    let host = Host::typical();
    host.0.write("sys/bus/pci/devices/README", "captured on Monday");
    host.0.link("sys/bus/pci/devices/0000:99:00.0", "sys/devices/gone");
    host.run(&["list"]).exits(0).says("0000:31:00.0");
}

#[test]
fn a_root_that_is_not_there_is_named() {
    let dir = tempfile::tempdir().unwrap();
    Ran::of(&["list", "--root", text(&dir.path().join("typo"))], dir.path())
        .exits(2)
        .says("/typo is not a folder");
}

#[test]
fn an_empty_root_is_a_host_with_no_devices() {
    let dir = tempfile::tempdir().unwrap();
    let run = |command| Ran::of(&[command, "--root", text(dir.path())], dir.path()).exits(0);
    for command in ["list", "tree", "plan"] {
        run(command).says("has no sys/bus/pci/devices");
    }
    run("status").says("No pools");
}
