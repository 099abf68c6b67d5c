//! Examples, the docs' config blocks, man pages and completions.

use std::fs;
use std::path::{Path, PathBuf};

use pcie_agent::offline::check_config;
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TextMergeStream};
use yaml_rust2::{Yaml, YamlLoader};

use crate::support::{Host, Ran, repository, text};

fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { files(&path, extension) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let pages =
        files(&repository("docs"), "md").into_iter().chain(["README.md", "CONTRIBUTING.md"].map(repository));
    pages.map(|page| (page.clone(), fs::read_to_string(page).unwrap()))
}

/// The resources that a manifest's containers and VMs ask for.
fn resources(yaml: &Yaml) -> Vec<&str> {
    let limits = yaml["limits"].as_hash().into_iter().flat_map(|limits| limits.keys());
    let own = limits.chain([&yaml["deviceName"]]).filter_map(Yaml::as_str).filter(|name| name.contains('/'));
    let below =
        yaml.as_hash().into_iter().flat_map(|it| it.values()).chain(yaml.as_vec().into_iter().flatten());
    own.chain(below.flat_map(resources)).collect()
}

#[test]
fn every_example_loads_and_asks_for_pools_that_its_config_has() {
    let configs = files(&repository("examples"), "toml");
    assert!(configs.len() >= 6);
    for config in configs {
        Ran::of(&["validate", text(&config)], &config).exits(0);
    }
    let mut asked = 0;
    for manifest in files(&repository("examples"), "yaml") {
        let documents = YamlLoader::load_from_str(&fs::read_to_string(&manifest).unwrap()).unwrap();
        for resource in documents.iter().flat_map(resources) {
            let config = fs::read_to_string(manifest.with_file_name("config.toml")).unwrap();
            assert!(config.contains(&format!("name = \"{resource}\"")), "{manifest:?} asks for {resource}");
            asked += 1;
        }
    }
    assert!(asked >= 5);
}

#[test]
fn node_problem_detector_runs_a_command_that_exists() {
    let config = fs::read(repository("examples/monitoring/node-problem-detector.json")).unwrap();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    let rule = &config["rules"][0];
    assert_eq!(rule["condition"], config["conditions"][0]["type"]);
    let args: Vec<&str> = rule["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap()).collect();
    Host::typical().run(&args).exits(0).says("ok: ");
}

#[test]
fn every_config_in_the_docs_loads() {
    let mut blocks = 0;
    for (page, markdown) in pages() {
        let mut events = TextMergeStream::new(Parser::new(&markdown));
        while let Some(event) = events.next() {
            if event == Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced("toml".into())))
                && let Some(Event::Text(block)) = events.next()
            {
                check_config(text(&page), &block).unwrap();
                blocks += 1;
            }
        }
    }
    assert!(blocks >= 8);
}

fn anchors(page: &Path) -> Vec<String> {
    let anchor = |title: &str| {
        title.replace(|c: char| !c.is_alphanumeric() && !" -".contains(c), "").trim().replace(' ', "-")
    };
    fs::read_to_string(page)
        .unwrap()
        .to_lowercase()
        .lines()
        .filter(|line| line.starts_with('#'))
        .map(anchor)
        .collect()
}

#[test]
fn every_link_in_the_docs_leads_to_a_file_and_a_heading() {
    for (page, markdown) in pages() {
        for event in Parser::new(&markdown) {
            if let Event::Start(Tag::Link { dest_url, .. }) = event {
                let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
                let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
                assert!(file.contains("://") || target.exists(), "{page:?} links to {file}");
                let found = anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor);
                assert!(found, "{page:?} links to {dest_url}");
            }
        }
    }
}

#[test]
fn every_command_has_a_man_page_a_completion_and_a_line_in_the_docs() {
    let dir = tempfile::tempdir().unwrap();
    let run = |args: &[&str]| Ran::of(args, dir.path()).exits(0).out;
    run(&["man", text(dir.path())]);
    let help = run(&["--help"]);
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help");
    let commands: Vec<&str> = commands.collect();
    assert!(commands.len() > 20);
    let docs = fs::read_to_string(repository("docs/agentctl.md")).unwrap();
    let scripts = ["bash", "zsh", "fish"].map(|shell| run(&["completions", shell]));
    for command in commands {
        assert!(dir.path().join(format!("agentctl-{command}.1")).exists(), "{command}");
        assert!(docs.contains(&format!("`{command}")), "{command}");
        assert!(scripts.iter().all(|script| script.contains(command)), "{command}");
    }
    let config = fs::read_to_string(dir.path().join("pcie-agent.toml.5")).unwrap();
    assert!(
        config.contains(".TP\n\\fBwhole_group\\fR (default: \\fBfalse\\fR)\nOther functions"),
        "{config}"
    );
}
