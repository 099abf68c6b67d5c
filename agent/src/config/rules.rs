//! A file's rules, and the tables `[[pool]]` and `[[bind]]`.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use pcie_vfio::Owner;
use toml::de::DeTable;

use super::policies::{self, Author};
use super::value::{File, Table, Value};
use super::{AddressPattern, Config, Error, Rule, Source, gpus, selector, sriov};
use crate::model::{Assignment, Inject, Kind, NameTemplate, PoolName, PoolSettings, Serve, Wipe, printable};

const BIND_KEYS: &[&str] =
    &["match", "exclude", "whole_group", "force", "early", "owner", "driver", "noiommu"];
#[rustfmt::skip]
const POOL_KEYS: &[&str] = &[
    "name", "match", "exclude", "whole_group", "force", "early", "owner", "driver", "inject", "nodes", "reset",
    "prepare", "release", "hook_timeout", "vhost_net", "rdma", "require_carrier", "topology", "serve",
    "noiommu", "prefer", "mediated", "companion_of", "wipe",
];
/// The values of `driver`: each with its kind of unit, and whether it rules out a variant of vfio-pci.
const DRIVERS: &[(&str, (Kind, bool))] = &[
    ("vfio", (Kind::VfioPci, false)),
    ("vfio-pci", (Kind::VfioPci, true)),
    ("host", (Kind::HostDriver, false)),
];
const MAX_HOOK_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

const MAX_RULES: usize = 1024;

pub(crate) fn parse(sources: Vec<Source>) -> Result<Config, Error> {
    let mut config = Config::default();
    // The policies come last: the other files say whether they count, and a clash is the policy's fault.
    let (policies, own): (Vec<_>, Vec<_>) = sources.iter().partition(|source| source.holds_policies());
    own.iter().try_for_each(|source| add_file(source, &mut config))?;
    if config.takes_policies == Some(true) {
        policies.iter().try_for_each(|source| add_file(source, &mut config))?;
    }
    if config.rules.len() + config.companions.len() + config.sriov.len() > MAX_RULES {
        let cause = format!("there are more than {MAX_RULES} rules");
        return Err(Error::of_file(&sources[0].path, cause, "let one rule match a list of devices"));
    }
    gpus::check_companions(&config)?;
    Ok(Config { sources, ..config })
}

/// Its files as one text.
pub(crate) fn to_stored(sources: &[Source]) -> String {
    serde_json::to_string(sources).expect("sources are plain text")
}

pub(crate) fn from_stored(text: &str) -> Config {
    let config = serde_json::from_str(text).ok().and_then(|sources| parse(sources).ok());
    config.unwrap_or(Config { unknown: !text.is_empty(), ..Config::default() })
}

fn add_file(source: &Source, config: &mut Config) -> Result<(), Error> {
    let file = File {
        path: source.path.as_path().into(),
        policy: None,
        text: source.text.trim_start_matches('\u{feff}'),
    };
    let document = DeTable::parse(file.text).map_err(|error| {
        let help = match file.text.contains('\u{a0}') {
            true => "fix the TOML there; the file has no-break spaces, which TOML does not take for spaces",
            false => "fix the TOML there; addresses, IDs and classes go in straight double quotes",
        };
        file.error(&error.span().unwrap_or_default(), error.message().trim().replace('\n', "; "), help)
    })?;
    let (author, name) = (source.author(), source.drop_in.as_deref().unwrap_or(""));
    if let Author::Cluster(_) = author {
        for policy in Table::top(&file, document.get_ref(), &["policy"])?.items("policy")? {
            let policy = policy.table(&["name", "uid", "generation", "pool", "bind", "sriov"])?;
            let own = policy.require("name", "\"dpdk\"")?.text()?;
            let part = File { path: file.path.clone(), policy: Some(printable(own).into()), text: file.text };
            add_rules(&policy.within(&part), &format!("{name}/{own}"), author, config)?;
        }
        return Ok(());
    }
    let top = Table::top(&file, document.get_ref(), &["pool", "bind", "sriov", "metrics", "cluster"])?;
    add_rules(&top, name, author, config)?;
    add_settings(&top, config)
}

/// `place` names the file, or the policy in it.
fn add_rules(top: &Table<'_>, place: &str, author: Author<'_>, config: &mut Config) -> Result<(), Error> {
    // With the count in it, a rule keeps its ID when it is edited, and no other rule inherits it.
    let rule_id = |index: usize, count: usize| format!("{place}#{index}/{count}");

    for value in top.items("pool")? {
        let table = value.table(POOL_KEYS)?;
        let template = name_template(&table)?;
        let name = new_pool_name(table.require("name", "\"example.com/gpu\"")?, template.as_ref(), config)?;
        match table.read("companion_of", pool_name)? {
            Some(of) => config.companions.push(gpus::companion(&table, name, of, POOL_KEYS)?),
            None => config.rules.push(rule(&table, pool_assignment(&table, name)?, template, author)?.into()),
        }
    }
    let binds = top.items("bind")?;
    for (index, value) in binds.iter().enumerate() {
        let assignment = Assignment::Bind { rule_id: rule_id(index, binds.len()) };
        config.rules.push(rule(&value.table(BIND_KEYS)?, assignment, None, author)?.into());
    }
    let sriovs = top.items("sriov")?;
    for (index, value) in sriovs.iter().enumerate() {
        config.sriov.push(sriov::parse(&value.table(sriov::KEYS)?, rule_id(index, sriovs.len()))?.into());
    }
    Ok(())
}

fn add_settings(top: &Table<'_>, config: &mut Config) -> Result<(), Error> {
    let metrics = top.read("metrics", |value| value.table(&["listen"]))?;
    if let Some(listen) = metrics.and_then(|table| table.get("listen")) {
        let address = listen.parse("write ADDR:PORT, such as \"127.0.0.1:9477\"")?;
        if config.metrics.replace(address).is_some_and(|earlier| earlier != address) {
            return Err(listen.bad("an earlier file gives another address", "set it in one file"));
        }
    }
    let cluster = top.read("cluster", |value| value.table(&["policies"]))?;
    if let Some(value) = cluster.and_then(|table| table.get("policies")) {
        let takes = value.flag()?;
        if config.takes_policies.replace(takes) == Some(!takes) {
            return Err(value.bad("an earlier file says the opposite", "set it in one file"));
        }
    }
    Ok(())
}

fn pool_name(value: Value<'_>) -> Result<PoolName, Error> {
    let (text, help) = (value.text()?, "write DOMAIN/NAME, such as \"example.com/gpu\"");
    PoolName::parse(text)
        .map_err(|why| value.bad(format!("{text:?} is no Kubernetes resource name: {why}"), help))
}

/// None for a `name` without a placeholder.
fn name_template(pool: &Table<'_>) -> Result<Option<NameTemplate>, Error> {
    let Some(value) = pool.get("name").filter(|name| name.text().is_ok_and(|text| text.contains('{'))) else {
        return Ok(None);
    };
    if let Some(other) = ["mediated", "companion_of"].into_iter().find_map(|key| pool.get(key)) {
        return Err(
            other.bad("only whole devices can have a name each", "take the placeholder out of `name`")
        );
    }
    let (text, help) = (value.text()?, "write it like \"example.com/nvme-{serial}\"");
    NameTemplate::parse(text)
        .map(Some)
        .map_err(|why| value.bad(format!("{text:?} gives no resource names: {why}"), help))
}

fn new_pool_name(
    value: Value<'_>,
    template: Option<&NameTemplate>,
    config: &Config,
) -> Result<PoolName, Error> {
    let name = template.map_or_else(|| pool_name(value), |it| Ok(PoolName::unchecked(&it.to_string())))?;
    let variables = pcie_agent_api::variables(name.as_str());
    let pools = config.rules.iter().filter_map(|rule| Some((rule.assignment.pool()?.0, &rule.origin)));
    for (other, origin) in pools.chain(config.companions.iter().map(|rule| (&rule.name, &rule.origin))) {
        if *other == name {
            let help = "give it another name, or make the first one's `match` a list of both";
            return Err(value.error(format!("the pool {name} is already defined at {origin}"), help));
        }
        let theirs = pcie_agent_api::variables(other.as_str());
        if let Some(shared) = theirs.iter().find(|theirs| variables.contains(theirs)) {
            let cause = format!("the pools {name} and {other} ({origin}) would both set {shared}");
            return Err(value.error(cause, "give one of them another name"));
        }
    }
    Ok(name)
}

fn pool_assignment(table: &Table<'_>, name: PoolName) -> Result<Assignment, Error> {
    let usual = if table.get("mediated").is_some() { Kind::Slice } else { Kind::VfioPci };
    let kind = table.read("driver", |value| value.choice(DRIVERS))?.map_or(usual, |(kind, _)| kind);
    let mut for_vfio = ["whole_group", "early", "noiommu"].into_iter().filter_map(|key| table.get(key));
    if let Some(value) = for_vfio.find(|value| kind == Kind::HostDriver && value.flag() == Ok(true)) {
        return Err(value.bad("a pool with driver = \"host\" binds nothing", "remove the key"));
    }
    let confined = kind == Kind::VfioPci && table.read("noiommu", Value::flag)? != Some(true);
    if let Some(value) = table.get("wipe").filter(|it| !confined && it.word() != Ok(Wipe::Never)) {
        let why = "the agent erases a drive through VFIO, behind an IOMMU";
        return Err(value.bad(why, "remove it, or the pool's `driver`, `mediated` or `noiommu`"));
    }
    let serve = table.read("serve", Value::word)?.unwrap_or(Serve::DevicePlugin);
    if let Some(value) =
        table.get("inject").filter(|it| serve == Serve::Dra && it.word() == Ok(Inject::Paths))
    {
        return Err(value.bad("DRA reaches containers through CDI alone", "remove the key"));
    }
    if let Some(value) = table.get("prefer").filter(|_| serve == Serve::Dra) {
        return Err(
            value.bad("with DRA the scheduler chooses", "remove the key, and put a constraint in the claim")
        );
    }
    Ok(Assignment::Pool { name, serve, kind })
}

fn rule(
    table: &Table<'_>,
    assignment: Assignment,
    template: Option<NameTemplate>,
    author: Author<'_>,
) -> Result<Rule, Error> {
    author.check_rule(table)?;
    let hook = |value| match author {
        Author::Root => hook(value),
        Author::Cluster(home) => policies::hook(value, home),
    };
    let usual = PoolSettings::default();
    let flag = |key, usual| table.read(key, Value::flag).map(|flag| flag.unwrap_or(usual));
    let drivers = if assignment.pool().is_some() { DRIVERS } else { &DRIVERS[..2] };
    let settings = PoolSettings {
        early: flag("early", usual.early)?,
        owner: table.read("owner", owner)?,
        inject: table.read("inject", Value::word)?.unwrap_or(usual.inject),
        nodes: table.read("nodes", Value::word)?.unwrap_or(usual.nodes),
        reset: table.read("reset", Value::word)?.unwrap_or(usual.reset),
        prepare: table.read("prepare", hook)?.unwrap_or_default(),
        release: table.read("release", hook)?.unwrap_or_default(),
        hook_timeout: table.read("hook_timeout", duration)?.unwrap_or(usual.hook_timeout),
        vhost_net: flag("vhost_net", usual.vhost_net)?,
        rdma: flag("rdma", usual.rdma)?,
        require_carrier: flag("require_carrier", usual.require_carrier)?,
        topology: flag("topology", usual.topology)?,
        plain_driver: table.read("driver", |value| value.choice(drivers))?.is_some_and(|(_, plain)| plain),
        noiommu: flag("noiommu", usual.noiommu)?,
        spread: table.read("prefer", |value| value.choice(&[("pack", false), ("spread", true)]))?
            == Some(true),
        wipe: table.read("wipe", Value::word)?.unwrap_or(usual.wipe),
        template,
    };
    let scope = selector::scope(table)?;
    Ok(Rule {
        origin: table.origin(),
        assignment,
        mediated: gpus::mediated(table, &scope)?,
        scope,
        whole_group: flag("whole_group", false)?,
        force: table.items("force")?.into_iter().map(AddressPattern::read).collect::<Result<_, _>>()?,
        settings: Arc::new(settings),
    })
}

fn owner(value: Value<'_>) -> Result<Owner, Error> {
    let text = value.text()?;
    let id =
        |id: &str| id.trim().parse().ok().filter(|id| *id != u32::MAX).or((id.trim() == "root").then_some(0));
    let both = text.split_once(':').or((text == "root").then_some((text, text)));
    let owner = both.and_then(|(uid, gid)| Some(Owner { uid: id(uid)?, gid: id(gid)? }));
    let help = "write both as numbers, such as \"107:107\"; names differ between containers";
    owner.ok_or_else(|| value.bad(format!("{text:?} is not uid:gid"), help))
}

fn hook(value: Value<'_>) -> Result<Vec<String>, Error> {
    let argv: Vec<_> =
        value.items()?.into_iter().map(|item| item.verbatim().map(String::from)).try_collect()?;
    let help =
        "write the program's full path and each argument as a list, such as [\"/usr/bin/logger\", \"hello\"]";
    // None of them quotes it, since it may have a password in it.
    let why = match argv.first() {
        Some(program) if !value.is_list() && program.contains(' ') => "no shell splits it into words",
        Some(program) if !program.starts_with('/') => "its first word is not a full path",
        _ if argv.iter().any(|word| word.contains('\0')) => "it has a NUL in it",
        _ => return Ok(argv),
    };
    Err(value.bad(why, help))
}

fn duration(value: Value<'_>) -> Result<Duration, Error> {
    let text = value.text()?;
    let duration =
        text.parse().map(Duration::from_secs).ok().or_else(|| humantime::parse_duration(text).ok());
    duration.filter(|duration| !duration.is_zero() && *duration <= MAX_HOOK_TIMEOUT).ok_or_else(|| {
        value.bad(format!("{text:?} is no time between 1ms and 24h"), "write it like \"20s\" or \"5m\"")
    })
}
