//! Puts the policies that select this node in force, and says how each has fared.

mod choose;
mod file;
mod wishes;

use std::convert::Infallible;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pcie_agent_api::policies::{DROP_IN, HOOKS};
use pcie_agent_api::policies_client::PoliciesClient;
use pcie_agent_api::{Empty, PolicyFile, PolicyText};
use pcie_kube::node::PolicyStatus;
use pcie_kube::update;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::transport::Channel;
use tonic::{Code, Status};

use self::choose::{Chooser, Verdict};
use self::file::Sections;
use self::wishes::Wish;
use crate::agent::{self, call};
use crate::node::Node;
use crate::status::{self, cut};

const NOT_TAKEN: &str = "this node takes no policies; add `policies = true` under [cluster] in its config, and run `agentctl apply`";
/// A plan costs the agent some work, and a busy node changes all the time.
const AFTER_NODE_CHANGE: Duration = Duration::from_secs(3);
/// Nothing tells of a hook that has been installed.
const RECHECK: Duration = Duration::from_secs(60);

pub(crate) async fn follow(node: &Node) -> Infallible {
    let (mut policies, mut object) = (node.policies.view.subscribe(), node.object.view.subscribe());
    let mut seen = node.seen.subscribe();
    loop {
        policies.mark_unchanged();
        object.mark_unchanged();
        seen.mark_unchanged();
        let result = reconcile(node).await;
        let pause = if result.is_ok() { RECHECK } else { AFTER_NODE_CHANGE };
        let stalled = match result {
            Ok(Some(statuses)) => {
                log_news(node, statuses);
                None
            }
            Ok(None) => {
                let view = node.policies.view.borrow();
                view.problem.clone().filter(|_| view.refused)
            }
            // The node's readiness says so, if the agent stays away.
            Err(error) if error.code() == Code::Unavailable || error.source().is_some() => None,
            Err(error) => Some(format!("pcie-agent cannot take them: {}", error.message())),
        };
        if update(&node.policies_stalled, stalled.clone().map(cut)) {
            stalled.inspect(|why| tracing::warn!("the policies stay as they are: {why:?}"));
        }
        let earliest = Instant::now() + AFTER_NODE_CHANGE;
        tokio::select! {
            _ = policies.changed() => {}
            _ = object.changed() => {}
            () = async { _ = seen.changed().await; sleep_until(earliest).await } => {}
            () = sleep(pause) => {}
        }
    }
}

fn log_news(node: &Node, statuses: Vec<PolicyStatus>) {
    let old = node.policy_status.borrow().clone().unwrap_or_default();
    for PolicyStatus { name, generation, error, .. } in &statuses {
        let old = old.iter().find(|old| old.name == *name);
        if let Some(error) = error.as_ref().filter(|_| old.is_none_or(|old| old.error != *error)) {
            tracing::warn!("policy {name}: {error:?}");
        }
        if let Some(generation) = generation.filter(|_| old.is_none_or(|old| old.generation != *generation)) {
            tracing::info!("policy {name}: generation {generation} is in force");
        }
    }
    update(&node.policy_status, Some(statuses));
}

/// None while the policies are not known, which is never taken to mean that there are none.
fn wishes(node: &Node, in_force: &Sections, hooks: &Path) -> Option<Vec<Wish>> {
    let (labels, policies) = (node.own_object().ok()??.labels, node.policies.view.borrow());
    Some(wishes::of(policies.current()?.values(), &labels, in_force, hooks))
}

async fn plan(mut agent: PoliciesClient<Channel>, sections: &Sections) -> Result<Verdict, Status> {
    match call(agent.plan_policies(PolicyText { text: file::render(sections) })).await {
        Err(error) if matches!(error.code(), Code::InvalidArgument | Code::OutOfRange) => {
            Ok(Err(one_line(&error)))
        }
        answer => answer.map(Ok),
    }
}

/// Without the line's number, which is of a text that nobody has seen.
fn one_line(error: &Status) -> String {
    let (place, rest) = error.message().split_once(": ").unwrap_or_default();
    let is_ours = place.rsplit_once(':').is_some_and(|(file, _)| file.ends_with(DROP_IN));
    if is_ours { rest } else { error.message() }.replace("\n  help: ", "; ")
}

/// Returns why the file cannot be put in force, if so.
async fn commit(
    mut agent: PoliciesClient<Channel>,
    old: &PolicyFile,
    text: Option<String>,
) -> Result<Option<String>, Status> {
    let path = Path::new(&old.path);
    // An agent with no valid config has not read the file, and does not know yet whether it takes policies.
    if !old.taken && old.text.is_none() {
        return Ok(None);
    } else if let Err(error) = file::store(path, text.as_deref()) {
        return Ok(Some(format!("cannot write {}: {error}", old.path)));
    } else if text == old.text || !old.taken {
        return Ok(None);
    }
    match call(agent.reload_policies(Empty {})).await {
        // The node's own files have changed since the plan. The next boot must not find a config that is wrong.
        Err(error) if error.code() == Code::InvalidArgument => {
            let kept = file::store(path, old.text.as_deref())
                .err()
                .map(|error| format!("; it stays there: {error}"));
            Ok(Some(one_line(&error) + &kept.unwrap_or_default()))
        }
        answer => answer.map(|_| None),
    }
}

async fn reconcile(node: &Node) -> Result<Option<Vec<PolicyStatus>>, Status> {
    let mut agent = agent::policies(node).await?;
    let old = call(agent.get_policies(Empty {})).await?;
    let in_force = file::parse(old.text.as_deref().filter(|_| old.taken));
    let in_force =
        in_force.map_err(|error| Status::data_loss(format!("cannot read {}: {error}", old.path)))?;
    let hooks = PathBuf::from_iter(Path::new(&old.path).ancestors().nth(2)).join(HOOKS);
    let Some(mut wishes) = wishes(node, &in_force, &hooks) else { return Ok(None) };
    for wish in wishes.iter_mut().filter(|_| !old.taken) {
        wish.rules = Err(NOT_TAKEN.into());
    }

    let mut chooser =
        Chooser::new(in_force.clone(), async |sections: &Sections| plan(agent.clone(), sections).await);
    let live = wishes.iter().filter(|wish| !wish.dry_run);
    let changes = live.filter_map(|wish| Some((wish.name.clone(), wish.rules.clone().ok()?)));
    let changes = Vec::from_iter(changes.filter(|(name, section)| in_force.get(name) != section.as_ref()));
    let mut errors = chooser.accept_all(changes.clone()).await?;
    if let Some(why) = commit(agent.clone(), &old, file::render(&chooser.accepted)).await? {
        changes.into_iter().for_each(|(name, _)| _ = errors.entry(name).or_insert_with(|| why.clone()));
        chooser.accepted = in_force.clone();
    }

    let mut statuses = Vec::new();
    for Wish { name, uid, generation: observed_generation, dry_run, rules } in wishes {
        let own = uid.as_ref().or(in_force.get(&name).map(|old| &old.uid));
        let generation =
            chooser.accepted.get(&name).filter(|it| Some(&it.uid) == own).map(|it| it.generation);
        let (plan, error) = match rules {
            Ok(None) if generation.is_none() => continue,
            Ok(section) if dry_run => match chooser.preview(&[(name.clone(), section)]).await? {
                Ok(plan) => (Some(status::plan(plan)), None),
                Err(why) => (None, Some(why)),
            },
            Ok(_) => (None, errors.remove(&name)),
            Err(why) => (None, Some(why)),
        };
        statuses.push(PolicyStatus {
            name,
            uid,
            observed_generation,
            generation,
            error: error.map(cut),
            plan,
        });
    }
    Ok(Some(statuses))
}
