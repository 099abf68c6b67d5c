use std::collections::BTreeMap;
use std::path::Path;

use tempfile::TempDir;

use super::*;
use crate::model::{FORMAT, HistoryEntry, Records, ResetState, Stage};

fn paths(home: &TempDir) -> Paths {
    Paths { folder: home.path().join("lib"), fallback: home.path().join("run/state.json") }
}

fn open(home: &TempDir) -> Result<(Store, Records, Integrity), Error> {
    Store::open(paths(home), FolderLock::take(&paths(home).folder)?, |_| {})
}

fn copy_tree(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_tree(&entry.path(), &to.join(entry.file_name())),
            false => drop(std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

/// A state folder as that format's release left it.
fn fixture(format: u32) -> TempDir {
    let home = tempfile::tempdir().unwrap();
    copy_tree(
        Path::new(&format!("{}/fixtures/format-{format}", env!("CARGO_MANIFEST_DIR"))),
        &paths(&home).folder,
    );
    home
}

/// The first format's fixture has sled's own files. The others get theirs here.
fn with_database(format: u32) -> TempDir {
    let home = fixture(format);
    if !paths(&home).db().exists() {
        open(&home).unwrap().0.sync();
    }
    home
}

fn add_tenure(store: &mut Store, state: &mut Records, until: u64) -> bool {
    state.add_history(HistoryEntry::at(["0000:01:10.0".parse().unwrap()], until));
    store.commit(state.drain_changes())
}

fn last_tenure(state: &Records) -> u64 {
    state.history.values().last().unwrap().until
}

#[test]
fn every_format_opens_whole_from_sled_and_from_its_copy() {
    for (format, lacking) in (1..=FORMAT).flat_map(|format| [(format, "sled"), (format, "state.json")]) {
        let home = if lacking == "sled" { fixture(format) } else { with_database(format) };
        let gone = paths(&home).folder.join(lacking);
        let _absent = std::fs::remove_dir_all(&gone).or_else(|_| std::fs::remove_file(&gone));
        assert!(!gone.exists());
        let (store, state, integrity) = open(&home).unwrap();
        assert_eq!(integrity, Integrity::Whole);
        let lease = state.units[&"0000:01:10.0".parse().unwrap()].lease.clone().unwrap();
        assert_eq!(lease.tenant.to_string(), "pod default/router");
        assert_eq!(lease.stage, Stage::Active(state.node.boot.clone()));
        assert_eq!(crate::config::from_stored(&state.config()).rules.len(), 2);

        // No field is dropped on the way in.
        if format == FORMAT {
            let mut again = state.clone();
            again.change_all();
            let written = again.drain_changes().into_iter().map(|(key, value)| (key, value.unwrap().into()));
            assert_eq!(parsed(&written.collect()), parsed(&store.rows));
        }
    }
}

fn parsed(rows: &Rows) -> BTreeMap<String, serde_json::Value> {
    let record = |value| serde_json::from_slice::<serde_json::Value>(value).unwrap()["record"].take();
    rows.iter().map(|(key, value)| (key.clone(), record(value))).collect()
}

#[test]
fn a_migration_changes_only_what_it_must_and_keeps_the_old_state_for_going_back() {
    let (home, quarantined) = (fixture(1), "0000:02:00.0".parse().unwrap());
    let released = copy::read_rows(&paths(&home).copy()).unwrap().unwrap();
    let (mut store, mut state, _) = open(&home).unwrap();
    assert_eq!(state.units[&quarantined].reset_state, ResetState::Failed);
    assert!(store.commit(state.drain_changes()));
    let (before, after) = (parsed(&released.records), parsed(&store.rows));
    assert_eq!(
        Vec::from_iter(before.keys().filter(|key| before[*key] != after[*key])),
        ["unit/0000:01:10.0", "unit/0000:02:00.0"]
    );
    drop(store);
    assert_eq!(open(&home).unwrap().1.migrated_from, None);

    let kept = paths(&home).folder.join("state.format-1.json");
    assert!(std::fs::read_to_string(&kept).unwrap().starts_with(r#"{"format":1,"#));
    assert_eq!(parsed(&copy::read_rows(&kept).unwrap().unwrap().records), before);
}

#[test]
fn p8_a_migration_that_cannot_keep_the_old_state_leaves_the_disk_alone_until_it_can() {
    let home = fixture(1);
    let (obstacle, released) =
        (paths(&home).folder.join("state.format-1.json"), std::fs::read(paths(&home).copy()).unwrap());
    std::fs::create_dir_all(obstacle.join("in-the-way")).unwrap();
    let (mut store, mut state, _) = open(&home).unwrap();
    assert!(add_tenure(&mut store, &mut state, 41));
    assert_eq!(std::fs::read(paths(&home).copy()).unwrap(), released);
    std::fs::remove_dir_all(&obstacle).unwrap();
    store.sync();
    assert!(obstacle.is_file() && store.problems().next().is_none());
}

#[test]
fn p8_a_commit_that_the_copy_lacks_is_found_in_sled() {
    let home = with_database(FORMAT);
    let (mut store, mut state, _) = open(&home).unwrap();
    assert!(add_tenure(&mut store, &mut state, 41));
    drop(store);
    assert_ne!(last_tenure(&read_only(&paths(&home)).unwrap()), 41);
    let (_, state, integrity) = open(&home).unwrap();
    assert_eq!((last_tenure(&state), integrity), (41, Integrity::Whole));
}

#[test]
fn p8_a_lock_on_the_database_that_outlasts_the_last_agent_is_no_damage() {
    let home = with_database(FORMAT);
    let (mut store, mut state, _) = open(&home).unwrap();
    assert!(add_tenure(&mut store, &mut state, 41));
    drop(store);
    let log = std::fs::File::open(paths(&home).db().join("db")).unwrap();
    log.lock().unwrap();
    std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        drop(log);
    });
    let (_, state, integrity) = open(&home).unwrap();
    assert_eq!((last_tenure(&state), integrity), (41, Integrity::Whole));
}

#[test]
fn p8_a_database_that_is_behind_an_exact_copy_does_not_outlast_a_commit() {
    let home = with_database(FORMAT);
    let (store, ..) = open(&home).unwrap();
    copy::write(&paths(&home).copy(), store.sequence + 1, true, &store.rows).unwrap();
    drop(store);
    let (mut store, mut state, _) = open(&home).unwrap();
    assert!(add_tenure(&mut store, &mut state, 41));
    drop(store);
    std::fs::write(paths(&home).copy(), "{").unwrap();
    assert_eq!(last_tenure(&open(&home).unwrap().1), 41);
}

#[test]
fn p8_damage_is_never_taken_for_an_empty_store() {
    let home = with_database(FORMAT);
    drop(open(&home).unwrap());
    std::fs::write(paths(&home).db().join("db"), vec![0x55; 4096]).unwrap();
    let (store, state, integrity) = open(&home).unwrap();
    assert_eq!((state.units.len(), integrity, store.problems().count()), (2, Integrity::Lagging, 1));
    drop(store);

    std::fs::write(paths(&home).copy(), "{\"format\":1,\"seq").unwrap();
    assert_eq!(open(&home).unwrap().2, Integrity::Lost);
    assert!(paths(&home).folder.join("state.damaged").exists());
    // Nothing has been committed since, so the loss must be found again.
    assert_eq!(open(&home).unwrap().2, Integrity::Lost);
}

#[test]
fn a_second_agent_is_refused() {
    let home = with_database(FORMAT);
    let _first = open(&home).unwrap();
    assert!(matches!(open(&home), Err(Error::Taken(_))));
}
