//! A config without the parts in which people put passwords: comments, and the arguments of hooks.

use pcie_agent_api::policies::HEADER;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::lexer::TokenKind;

use super::Source;

const REMOVED: &str = "/removed";

pub(crate) fn redact_hook(argv: &mut [String]) {
    let secret = argv.iter_mut().enumerate().filter(|(index, word)| may_be_secret(*index, word));
    secret.for_each(|(_, word)| *word = REMOVED.into());
}

/// An argument, or a whole command that was written where the program belongs.
fn may_be_secret(index: usize, word: &str) -> bool {
    index > 0 || word.contains(char::is_whitespace)
}

/// Every rule stays on its line. The file must be one that loads, or a misspelt hook would keep its arguments.
pub(crate) fn redact(source: &Source) -> Source {
    let text = source.text.trim_start_matches('\u{feff}');
    // The policies' file is not parsed on a node that takes none.
    let Ok(document) = DeTable::parse(text) else {
        return Source { text: format!("{HEADER}\n"), ..source.clone() };
    };
    let pools = document.get_ref().get("pool").into_iter().flat_map(items).map(Spanned::get_ref);
    let hooks = pools.flat_map(|pool| [pool.get("prepare"), pool.get("release")]).flatten();
    let words = hooks.flat_map(|hook| items(hook).iter().enumerate());
    let secret =
        words.filter(|(index, word)| may_be_secret(*index, word.get_ref().as_str().unwrap_or_default()));
    let arguments = Vec::from_iter(secret.map(|(_, word)| word.span()));
    let token = |token: toml_parser::lexer::Token| {
        let (start, own) = (token.span().start(), &text[token.span().start()..token.span().end()]);
        match arguments.iter().find(|argument| argument.contains(&start)) {
            Some(argument) if argument.start == start => {
                format!("{REMOVED:?}{}", "\n".repeat(own.matches('\n').count()))
            }
            None if token.kind() != TokenKind::Comment || own == HEADER => own.to_owned(),
            _ => String::new(),
        }
    };
    Source { text: toml_parser::Source::new(text).lex().map(token).collect(), ..source.clone() }
}

fn items<'a>(value: &'a Spanned<DeValue<'a>>) -> &'a [Spanned<DeValue<'a>>] {
    value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items)
}
