//! `bind`, `unbind` and `vfs`: edit the drop-in, have the agent plan it, and only then write and apply.

use std::path::Path;

use pcie_agent_api::{Device, Origin, PlanRequest, Problem};
use pcie_term::{Line, Terminal, parts};
use toml_edit::Value;

use super::apply::Run;
use super::drop_in::{self, DropIn};
use super::report::{Report, is_refusal};
use super::rules::Rules;
use crate::cli::{Bind, Count, Global, Vfs, Wait};
use crate::error::{Error, Exit, Result};
use crate::source::{self, Source};

pub(crate) fn bind(global: &Global, term: &mut Terminal<'_>, bind: &Bind) -> Result<Exit> {
    let mut edit = Edit::open(global, &bind.device, &bind.wait)?;
    let device = edit.unit()?;
    edit.require_ours("bind", &device, device.rule.as_ref())?;
    let keys = [
        bind.whole_group.then(|| ("whole_group", true.into())),
        bind.force.then(|| ("force", Value::from_iter([&edit.device.address]))),
        bind.early.then(|| ("early", true.into())),
        bind.owner.as_ref().map(|owner| ("owner", owner.into())),
    ];
    edit.rules.set("bind", &device, keys.into_iter().flatten().collect())?;
    let report = edit.commit(term, Intent::Add)?;
    let exit = report.print(term);
    for (key, option) in [("force", "--force"), ("whole_group", "--whole-group")] {
        if !term.is_json() && report.problems.iter().any(|problem| problem.override_key() == key) {
            term.note(&format!("with `bind`, {option} sets `{key}`"));
        }
    }
    Ok(exit)
}

pub(crate) fn unbind(global: &Global, term: &mut Terminal<'_>, subject: &str, wait: &Wait) -> Result<Exit> {
    let mut edit = Edit::open(global, subject, wait)?;
    let device = edit.unit()?;
    edit.require_ours("bind", &device, device.rule.as_ref())?;
    let unruled = device.state == "host" && !edit.rules.has("bind", &device.address);
    if let Some(driver) = device.driver.as_ref().filter(|driver| unruled && driver.contains("vfio")) {
        return Err(Error::refused(format!("{} is on {driver}, but no rule put it there", device.address))
            .help("undo it with the tool that did; `agentctl doctor` looks for such tools"));
    }
    edit.rules.remove("bind", &device.address);
    Ok(edit.commit(term, Intent::Remove)?.print(term))
}

pub(crate) fn vfs(global: &Global, term: &mut Terminal<'_>, vfs: &Vfs) -> Result<Exit> {
    let mut edit = Edit::open(global, &vfs.device, &vfs.wait)?;
    let pf = edit.device.clone();
    if let Some(parent) = &pf.parent {
        return Err(
            Error::refused(format!("{} is itself a VF", pf.address)).help(format!("name its PF, {parent}"))
        );
    }
    edit.require_ours("sriov", &pf, pf.sriov_rule.as_ref())?;
    let count = match vfs.count {
        Count::Exactly(count) => require_room(&pf, count).map(|()| Value::from(i64::from(count)))?,
        Count::Max => require_room(&pf, 1).map(|()| "max".into())?,
        Count::Unset => {
            edit.rules.remove("sriov", &pf.address);
            return Ok(edit.commit(term, Intent::Remove)?.print(term));
        }
    };
    let keys = [Some(("vfs", count)), vfs.resize.as_ref().map(|when| ("resize", when.into()))];
    edit.rules.set("sriov", &pf, keys.into_iter().flatten().collect())?;
    let report = edit.commit(term, Intent::Add)?;
    let exit = report.print(term);
    if vfs.resize.is_none() && report.pending.iter().any(|step| step.waits_for_boot) {
        let why = pf.host_uses.first().map(|how| format!(", since the host uses it: {how}"));
        term.note(&format!("{} is resized at the next boot{}", pf.address, why.unwrap_or_default()));
        term.aside([Line::help("`--resize when-free` does it now, and may take the link down for a moment")]);
    }
    Ok(exit)
}

fn require_room(pf: &Device, count: u16) -> Result<()> {
    let address = &pf.address;
    match pf.max_vfs {
        Some(max) if u32::from(count) <= max => Ok(()),
        Some(max) => Err(Error::refused(format!("{address} can have {max} VFs, not {count}"))
            .help("ask for `max`, or raise the limit in the card's firmware settings")),
        None => Err(Error::refused(format!("{address} has no SR-IOV"))
            .help("`agentctl doctor` lists the devices that have; some need it switched on in firmware")),
    }
}

#[derive(PartialEq)]
enum Intent {
    Add,
    /// The guards do not apply to it.
    Remove,
}

struct Edit<'a> {
    source: Source,
    file: DropIn,
    rules: Rules,
    before: String,
    device: Device,
    wait: &'a Wait,
}

impl<'a> Edit<'a> {
    fn open(global: &Global, subject: &str, wait: &'a Wait) -> Result<Self> {
        let source = if wait.dry_run {
            Source::open(global)?
        } else {
            Source::Live(source::agent(global)?.answering(wait.timeout)?.into())
        };
        let config = global.config.clone().map_or_else(|| source.status().map(|it| it.config.into()), Ok)?;
        let lock = (!wait.dry_run).then(|| global.socket().with_file_name("agentctl.lock"));
        let file = DropIn::open(&config, lock.as_deref())?;
        let rules = Rules::parse(file.text.as_deref().unwrap_or_default())
            .map_err(|error| error.within(&file.path().display().to_string()))?;
        Ok(Self { device: source.device(subject)?, before: rules.text(), source, file, rules, wait })
    }

    /// The function that the rule is about: one that only came along has none of its own.
    fn unit(&self) -> Result<Device> {
        match &self.device.unit {
            Some(unit) if !self.rules.has("bind", &self.device.address) => self.source.device(unit),
            _ => Ok(self.device.clone()),
        }
    }

    fn require_ours(&self, kind: &str, device: &Device, rule: Option<&Origin>) -> Result<()> {
        match rule {
            Some(rule) if !is_ours(rule) || !self.rules.has(kind, &device.address) => {
                Err(Error::refused(format!("{} is governed by {}", device.address, parts::origin(rule)))
                    .help("change that rule, then run `agentctl apply`"))
            }
            _ => Ok(()),
        }
    }

    fn commit(self, term: &mut Terminal<'_>, intent: Intent) -> Result<Report> {
        let text = self.rules.text();
        let edited = text != self.before;
        let mut plan = self.source.plan(PlanRequest {
            text: Some(text.clone()),
            drop_in: Some(drop_in::NAME.to_owned()),
            label: Some(self.file.path().display().to_string()),
            give_back: false,
        })?;
        let scope = Scope::of(&self.device, &self.source.devices("")?);
        plan.problems.retain(|problem| scope.has_problem(problem));
        let refused =
            |problem: &Problem| problem.kind == "config" || (intent == Intent::Add && is_refusal(problem));
        if plan.problems.iter().any(refused) {
            plan.problems.retain(refused);
            // That rule is never written, so its line would lead nowhere.
            plan.problems.iter_mut().for_each(|problem| drop(problem.rule.take_if(|rule| is_ours(rule))));
            return Ok(Report { dry_run: self.wait.dry_run, problems: plan.problems, ..Report::default() });
        }
        let agent = match &self.source {
            Source::Live(agent) if !self.wait.dry_run => agent,
            _ => {
                let report = Report::of_plan(plan);
                return Ok(Report { changed: report.changed || edited, ..report });
            }
        };
        if edited {
            self.file.write(&text)?;
        }
        let run = match Run::start(agent, false) {
            Err(error) if edited && matches!(error.exit, Exit::Usage | Exit::Refused) => {
                if let Err(second) = self.file.restore() {
                    term.error(&second.message, second.help.as_deref());
                }
                return Err(error);
            }
            run => run?,
        };
        // The agent has read the file: the next agentctl need not wait for this one's holders.
        drop(self.file);
        let mut report = run.follow(term, self.wait, |step| scope.has(&step.address))?;
        report.problems.retain(|problem| scope.has_problem(problem));
        report.changed |= edited;
        Ok(report)
    }
}

fn is_ours(rule: &Origin) -> bool {
    Path::new(&rule.file).ends_with(drop_in::NAME)
}

/// The addresses that a command is about. Trouble with other devices does not decide its exit code.
struct Scope(Vec<String>);

impl Scope {
    fn of(device: &Device, all: &[Device]) -> Self {
        let vfs = all.iter().filter(|it| it.parent.as_ref() == Some(&device.address)).map(|vf| &vf.address);
        Self([&device.address].into_iter().chain(&device.group_members).chain(vfs).cloned().collect())
    }

    fn has(&self, address: &str) -> bool {
        self.0.iter().any(|ours| ours == address)
    }

    fn has_problem(&self, problem: &Problem) -> bool {
        match (&problem.address, &problem.rule) {
            _ if problem.kind == "config" => true,
            (Some(address), _) => self.has(address),
            (None, Some(rule)) => is_ours(rule) && is_refusal(problem),
            (None, None) => problem.kind == "host",
        }
    }
}
