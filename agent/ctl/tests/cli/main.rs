//! agentctl as its users run it: on a fake kernel's tree with `--root`, or against a scripted agent.
//! The tests in tests/fake run it against the real agent.
#![allow(clippy::unwrap_used)]

mod capture;
mod changes;
mod doctor;
mod documentation;
mod gpus;
mod import;
mod import_properties;
mod packaging;
mod scripted;
mod support;
mod terminal;
mod validate;
mod views;
