//! Helpers for the text that is shown.

use std::fmt::Display;

use itertools::Itertools;
use sha2::{Digest, Sha256};

/// Sixteen hex digits that stay the same from release to release.
pub(crate) fn digest(text: &str) -> String {
    format!("{:02x}", Sha256::digest(text)[..8].iter().format(""))
}

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().join(", ")
}

/// A list that names no more than fit on a line or two.
pub(crate) fn some_of(items: &[impl Display]) -> String {
    match items.split_at_checked(8) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", list(first), rest.len()),
        _ => list(items),
    }
}

/// Text from outside, with control characters spelt out so that it cannot forge a log line.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Without its middle, if it has more characters than that. An error that quotes its input must stay short
/// enough for the header in which gRPC sends it.
pub(crate) fn cut(text: impl ToString, most: usize) -> String {
    let characters: Vec<_> = text.to_string().chars().collect();
    if characters.len() <= most {
        return text.to_string();
    }
    characters[..most / 2].iter().chain(&['…']).chain(&characters[characters.len() - most / 2..]).collect()
}

/// What a program has printed, in marks by which [`without_output`] finds it in any text. Nothing stays nothing.
pub(crate) fn quote_output(output: &str) -> String {
    if output.is_empty() {
        String::new()
    } else {
        format!("«{}»", printable(output).replace(['«', '»'], "'"))
    }
}

/// A hook can print a password. Without the closing mark, the rest of the line goes.
pub(crate) fn without_output(text: &str) -> String {
    let part = |part: &str| match part.split_once('«') {
        Some((before, rest)) => format!("{before}«removed»{}", if rest.ends_with('\n') { "\n" } else { "" }),
        None => part.to_owned(),
    };
    text.split_inclusive(['»', '\n']).map(part).collect()
}
