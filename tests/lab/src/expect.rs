//! Assertions that end a scenario with an error, and say what was found instead.

use std::fmt::{Debug, Display};
use std::panic::Location;

use anyhow::{Result, ensure};
use serde_json::Value;

#[track_caller]
pub(crate) fn equal<A: PartialEq<B> + Debug, B: Debug>(found: A, expected: B) -> Result<()> {
    ensure!(found == expected, "{}: found {found:?}, expected {expected:?}", Location::caller());
    Ok(())
}

#[track_caller]
pub(crate) fn mentions(text: &impl Display, words: &[&str]) -> Result<()> {
    let text = text.to_string();
    for word in words {
        ensure!(text.contains(word), "{}: no {word:?} in {text}", Location::caller());
    }
    Ok(())
}

/// The elements of a JSON array; none for anything else.
pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
