//! The protocol's messages as text, the same in every command.

use itertools::chain;
use pcie_agent_api::verdict::is_fault;
use pcie_agent_api::{Device, Event, Holder, Origin, Problem, Step};

use crate::{Line, Tone};

pub fn origin(origin: &Origin) -> String {
    match origin.line {
        0 => origin.file.clone(),
        line => format!("{}:{line}", origin.file),
    }
}

pub fn problem(problem: &Problem) -> Vec<Line> {
    let tone = if is_fault(problem) { Tone::Bad } else { Tone::Warn };
    let head = Line::toned(tone, format!("{}: ", problem.kind)).then(&problem.summary);
    let reason = problem.reason.lines().map(|line| Line::from("  ").then(line));
    let rule = problem.rule.iter().map(|rule| Line::toned(Tone::Dim, format!("  rule: {}", origin(rule))));
    chain!([head], reason, rule, (!problem.help.is_empty()).then(|| Line::help(&problem.help))).collect()
}

/// Most of the agent's sentences name their device themselves.
fn about(address: &str, text: &str) -> String {
    if text.contains(address) { text.to_owned() } else { format!("{address}: {text}") }
}

pub fn step(step: &Step) -> Line {
    Line::from(about(&step.address, &step.summary)).then(waits(step))
}

pub fn waits(step: &Step) -> Line {
    Line::toned(
        Tone::Warn,
        step.waiting_for.as_ref().map(|whom| format!(" (waits for {whom})")).unwrap_or_default(),
    )
}

pub fn steps(steps: &[Step]) -> impl Iterator<Item = Line> {
    steps.iter().map(|it| Line::from("  ").then(step(it)))
}

pub fn event(event: &Event) -> Line {
    let (kind, message) =
        event.done.as_deref().map_or((&*event.kind, &*event.message), |step| ("done", step));
    let tone = if ["failed", "quarantined", "unhealthy"].contains(&kind) { Tone::Bad } else { Tone::Good };
    Line::toned(tone, format!("{kind}: ")).then(about(event.address.as_deref().unwrap_or_default(), message))
}

pub fn state(device: &Device) -> Line {
    let tone = match device.state.as_str() {
        "host" => Tone::Dim,
        "free" | "bound" | "leased" if device.healthy == Some(false) => {
            return Line::toned(Tone::Bad, format!("{},unhealthy", device.state));
        }
        "free" | "bound" => Tone::Good,
        "leased" | "open" => Tone::Plain,
        "refused" | "quarantined" | "stuck" | "missing" => Tone::Bad,
        _ => Tone::Warn,
    };
    Line::toned(tone, &device.state)
}

/// "namespace/pod", or what is known instead.
pub fn holder(holder: &Holder) -> String {
    let spaced = |name: &String| holder.namespace.as_ref().map_or(name.clone(), |it| format!("{it}/{name}"));
    match holder {
        Holder { pod: Some(pod), claim: Some(claim), .. } => format!("{} (claim {claim})", spaced(pod)),
        Holder { pod: Some(pod), .. } => spaced(pod),
        Holder { claim: Some(claim), .. } => format!("claim {}", spaced(claim)),
        Holder { pid: Some(pid), command: Some(command), .. } => format!("pid {pid} ({command})"),
        Holder { pid: Some(pid), .. } => format!("pid {pid}"),
        Holder { pod_uid: Some(_), .. } => "a pod".to_owned(),
        _ => "-".to_owned(),
    }
}
