//! `validate`.

use crate::support::{Ran, text};

fn validate(files: &[&str]) -> Ran {
    let dir = tempfile::tempdir().unwrap();
    let paths = Vec::from_iter((0..files.len()).map(|index| dir.path().join(format!("{index}.toml"))));
    paths.iter().zip(files).for_each(|(path, config)| std::fs::write(path, config).unwrap());
    Ran::of(&Vec::from_iter(["validate"].into_iter().chain(paths.iter().map(|path| text(path)))), dir.path())
}

fn pool(name: &str, selector: &str) -> String {
    format!("[[pool]]\nname = \"example.com/{name}\"\nmatch = {{ {selector} }}\n")
}

fn sriov(vfs: &str) -> String {
    format!("[[sriov]]\nmatch = {{ interface = \"ens1f*\" }}\nvfs = {vfs}\n")
}

#[test]
fn two_rules_that_must_meet_are_named_with_their_lines() {
    for (one, other, exit) in [
        (r#"id = "10de:2330""#, r#"id = "10DE:2330""#, 2),
        (r#"id = "10de:*""#, r#"id = "10de:2330", numa = 1"#, 2),
        (r#"id = ["10de:2330", "10de:2331"], numa = 0"#, r#"id = ["10de:2331", "10de:2332"]"#, 2),
        (r#"parent = "ens1", vf = "0-3""#, r#"parent = "ens1", vf = "3-7""#, 2),
        (r#"parent = "ens1", vf = "0-3""#, r#"parent = "ens1", vf = "4-7""#, 0),
        (r#"parent = "ens1""#, r#"parent = "ens2""#, 0),
        (r#"address = "01:00.2""#, r#"address = "0000:01:00.2""#, 2),
        (r#"class = "network""#, r#"class = "0200""#, 2),
        (r#"class = "0207""#, r#"class = "0200""#, 0),
        (r#"serial = "sn1""#, r#"serial = "SN1""#, 2),
        (r#"interface = "ens[!1]*""#, r#"interface = "ens[1]*""#, 0),
        (r#"id = "10de:2330", numa = 0"#, r#"id = "10de:2330", numa = 1"#, 0),
        (r#"id = "10de:2330""#, r#"slot = "3""#, 0),
    ] {
        let ran = validate(&[&pool("a", one), &pool("b", other)]).exits(exit);
        ran.says(if exit == 0 {
            "Valid."
        } else {
            "/1.toml:1: this rule and the one at /0.toml:1 both want"
        });
    }
    let (gpus, bind) = (r#"id = "10de:2330""#, "[[bind]]\nmatch = { id = \"10de:2330\" }\n");
    validate(&[&sriov("2"), &sriov("4")]).exits(2);
    validate(&[&pool("a", gpus), bind]).exits(2);
    validate(&[&sriov("2"), &pool("a", "interface = \"ens1f*\"")]).exits(2).says("matched by `parent`");
    validate(&[bind, bind]).exits(0);
    validate(&[&(pool("a", gpus) + "exclude = { numa = 1 }"), &pool("b", &format!("{gpus}, numa = 1"))])
        .exits(0);
    let slices = |name| pool(name, gpus) + &format!("mediated = {{ type = \"{name}\", count = 1 }}");
    validate(&[&slices("a"), &slices("b")]).exits(0);
}

#[test]
fn a_range_of_vfs_must_be_within_their_count() {
    let range = |parent: &str, vfs: &str| pool("a", &format!("parent = \"{parent}\", vf = \"{vfs}\""));
    validate(&[&sriov("4"), &range("ens1f0", "4-7")])
        .exits(2)
        .says("vf 4-7 is out of range")
        .says("/0.toml:1 makes 4 VFs");
    validate(&[&sriov("4"), &range("ens1f0", "4")]).exits(2);
    validate(&[&sriov("4"), &range("ens1f0", "0-3")]).exits(0);
    validate(&[&sriov("\"max\""), &range("ens1f0", "4-7")]).exits(0);
    validate(&[&(sriov("4") + "exclude = { numa = 1 }"), &range("ens1f0", "4-7")]).exits(0);
    validate(&[&sriov("4"), &pool("a", r#"parent = { interface = ["ens1f0", "ens3"] }, vf = 7"#)]).exits(0);
    validate(&[&sriov("4"), &range("ens2f0", "4-7")]).exits(0);
}

#[test]
fn a_file_that_does_not_load_or_is_not_there_gives_2() {
    validate(&["", "\n[[pol]]"]).exits(2).says("/1.toml:2").says("did you mean `pool`");
    let dir = tempfile::tempdir().unwrap();
    let run = |path: &std::path::Path| Ran::of(&["validate", text(path), "-o", "json"], dir.path());
    assert_eq!(run(&dir.path().join("typo.toml")).exits(2).says("cannot read it").json()["valid"], false);
    run(dir.path()).exits(2).says("has no .toml file");
    std::fs::create_dir(dir.path().join("conf.d")).unwrap();
    std::fs::write(dir.path().join("config.toml"), "").unwrap();
    run(dir.path()).exits(0);
    std::fs::write(dir.path().join("conf.d/drop-in.toml"), "[[pol]]").unwrap();
    run(dir.path()).exits(2).says("/conf.d/drop-in.toml:1");
    std::fs::write(dir.path().join("in-folder.toml"), "[[pol]]").unwrap();
    run(dir.path()).exits(2).says("/in-folder.toml:1");
}
