//! `validate`.

use std::path::PathBuf;

use pcie_term::{Line, Terminal, Tone};
use serde_json::json;

use crate::error::Exit;

pub(crate) fn run(term: &mut Terminal<'_>, files: &[PathBuf]) -> Exit {
    let errors = pcie_agent::offline::validate(files);
    term.report(&json!({ "valid": errors.is_empty(), "errors": errors }), |term| {
        errors.iter().for_each(|error| term.error(error, None));
        term.lines(errors.is_empty().then(|| Line::toned(Tone::Good, "Valid.")));
    });
    if errors.is_empty() { Exit::Done } else { Exit::Usage }
}
