use tempfile::TempDir;

use super::*;
use crate::config::Config;
use crate::model::{Stage, Tenure};

fn paths(home: &TempDir) -> Paths {
    Paths { folder: home.path().join("lib"), fallback: home.path().join("run/state.json") }
}

fn open(home: &TempDir) -> Result<(Store, State, Trust), Error> {
    Store::open(paths(home), Lock::take(&paths(home).folder)?, |_| {})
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

fn add_tenure(store: &mut Store, state: &mut State, until: u64) -> bool {
    let addresses = vec!["0000:01:10.0".parse().unwrap()];
    state.add_history(Tenure {
        resource: None,
        addresses,
        tenant: None,
        process: None,
        since: 0,
        until,
        chores: Vec::new(),
    });
    store.commit(state.drain_changes())
}

fn last_tenure(state: &State) -> u64 {
    state.history.values().last().unwrap().until
}

#[test]
fn every_format_opens_whole_from_sled_and_from_its_copy() {
    for (format, lacking) in
        (1..=crate::model::FORMAT).flat_map(|format| [(format, "sled"), (format, "state.json")])
    {
        let home = fixture(format);
        let gone = paths(&home).folder.join(lacking);
        std::fs::remove_dir_all(&gone).or_else(|_| std::fs::remove_file(&gone)).unwrap();
        let (store, state, trust) = open(&home).unwrap();
        assert_eq!(trust, Trust::Whole);
        let lease = state.units[&"0000:01:10.0".parse().unwrap()].lease.clone().unwrap();
        assert_eq!((lease.tenant.to_string(), lease.stage), ("pod default/router".into(), Stage::Held));
        assert_eq!(Config::from_stored(&state.config()).unwrap().rules.len(), 2);

        // No field is dropped on the way in.
        let mut again = State::default();
        again.node = state.node.clone();
        again.set_config(&state.config());
        state.functions.iter().for_each(|(key, record)| again.functions.put(*key, (**record).clone()));
        state.units.iter().for_each(|(key, record)| again.units.put(*key, (**record).clone()));
        state.pfs.iter().for_each(|(key, record)| again.pfs.put(*key, (**record).clone()));
        state.terms.iter().for_each(|(key, record)| again.terms.put(key.clone(), (**record).clone()));
        state.history.iter().for_each(|(key, record)| again.history.put(*key, (**record).clone()));
        let written: Rows =
            again.drain_changes().into_iter().map(|(key, value)| (key, value.unwrap().into())).collect();
        let parsed = |rows: &Rows| -> Vec<(String, serde_json::Value)> {
            rows.iter().map(|(key, value)| (key.clone(), serde_json::from_slice(value).unwrap())).collect()
        };
        assert_eq!(parsed(&written), parsed(&store.rows));
    }
}

#[test]
fn p8_a_commit_that_the_copy_lacks_is_found_in_sled() {
    let home = fixture(1);
    let (mut store, mut state, _) = open(&home).unwrap();
    assert!(add_tenure(&mut store, &mut state, 41));
    drop(store);
    assert_ne!(last_tenure(&read_only(&paths(&home)).unwrap()), 41);
    let (_, state, trust) = open(&home).unwrap();
    assert_eq!((last_tenure(&state), trust), (41, Trust::Whole));
}

#[test]
fn p8_commits_from_before_there_is_a_database_are_whole() {
    let home = tempfile::tempdir().unwrap();
    for until in [1, 2] {
        let (mut store, mut state, trust) = open(&home).unwrap();
        assert_eq!((state.history.len(), trust), (until - 1, Trust::Whole));
        assert!(add_tenure(&mut store, &mut state, until as u64) && !paths(&home).db().exists());
    }
    open(&home).unwrap().0.tend();
    std::fs::remove_file(paths(&home).copy()).unwrap();
    let (_, state, trust) = open(&home).unwrap();
    assert_eq!((last_tenure(&state), trust), (2, Trust::Whole));
}

#[test]
fn p8_a_database_that_is_behind_an_exact_copy_does_not_outlast_a_commit() {
    let home = fixture(1);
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
    let home = fixture(1);
    drop(open(&home).unwrap());
    std::fs::write(paths(&home).db().join("db"), vec![0x55; 4096]).unwrap();
    let (store, state, trust) = open(&home).unwrap();
    assert_eq!((state.units.len(), trust, store.problems().count()), (2, Trust::Lagging, 1));
    drop(store);

    std::fs::write(paths(&home).copy(), "{\"format\":1,\"seq").unwrap();
    assert_eq!(open(&home).unwrap().2, Trust::Lost);
    assert!(paths(&home).folder.join("state.damaged").exists());
    // Nothing has been committed since, so the loss must be found again.
    assert_eq!(open(&home).unwrap().2, Trust::Lost);
}

#[test]
fn a_second_agent_is_refused() {
    let home = fixture(1);
    let _first = open(&home).unwrap();
    assert!(matches!(open(&home), Err(Error::Taken(_))));
}
