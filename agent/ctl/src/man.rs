//! Man pages: the commands from their `--help` text, the config from its page in docs/.

use std::fs;
use std::path::Path;

use clap::CommandFactory;
use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag, TagEnd};

use crate::cli::Cli;
use crate::error::{Error, Exit, Result};

const CONFIG: &str = include_str!("../../../docs/config.md");

pub(crate) fn write(dir: &Path) -> Result<Exit> {
    fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), dir))
        .and_then(|()| fs::write(dir.join("pcie-agent.toml.5"), config_page()))
        .map_err(|error| Error::file("write man pages to", dir, &error))?;
    Ok(Exit::Done)
}

fn config_page() -> String {
    let mut page = Page::default();
    page.request(concat!(".TH PCIE\\-AGENT.TOML 5 \"\" \"pcie\\-agent ", env!("CARGO_PKG_VERSION"), "\""));
    page.request(".SH NAME\npcie\\-agent.toml \\- the configuration of pcie\\-agent");
    Parser::new_ext(CONFIG, Options::ENABLE_TABLES).for_each(|event| page.add(event));
    page.request(".SH SEE ALSO\n.BR agentctl (1)");
    page.roff
}

/// Markdown as roff. A table's row becomes a paragraph that is tagged with its first cell.
#[derive(Default)]
struct Page {
    roff: String,
    /// The title and a table's heads are not printed.
    muted: bool,
    columns: usize,
    column: usize,
}

impl Page {
    fn add(&mut self, event: Event<'_>) {
        match event {
            Event::Start(Tag::Heading { level: HeadingLevel::H1, .. }) => {
                self.request(".SH DESCRIPTION");
                self.muted = true;
            }
            Event::Start(Tag::Heading { .. }) => self.request(".SS"),
            Event::Start(Tag::Paragraph) => self.request(".PP"),
            Event::Start(Tag::Item) => self.request(".IP \\(bu 2"),
            Event::Start(Tag::CodeBlock(_)) => self.request(".PP\n.RS 4\n.nf"),
            Event::End(TagEnd::CodeBlock) => self.request(".fi\n.RE"),
            Event::Start(Tag::Table(columns)) => (self.columns, self.muted) = (columns.len(), true),
            Event::End(TagEnd::Heading(_) | TagEnd::TableHead) => self.muted = false,
            Event::Start(Tag::TableRow) => {
                self.request(".TP");
                self.column = 0;
            }
            Event::End(TagEnd::TableCell) => self.end_cell(),
            Event::Text(text) => self.text(&text),
            Event::Code(code) if !self.muted => {
                self.roff += "\\fB";
                self.text(&code);
                self.roff += "\\fR";
            }
            Event::SoftBreak => self.text(" "),
            _ => {}
        }
    }

    /// Of three columns, the second is the default.
    fn end_cell(&mut self) {
        self.column += 1;
        match (self.columns, self.column) {
            (3, 1) => self.text(" (default: "),
            (3, 2) => self.text(")\n"),
            _ => self.text("\n"),
        }
    }

    fn request(&mut self, request: &str) {
        if !self.roff.is_empty() && !self.roff.ends_with('\n') {
            self.roff.push('\n');
        }
        self.roff += request;
        self.roff.push('\n');
    }

    fn text(&mut self, text: &str) {
        for c in text.chars().filter(|_| !self.muted) {
            match c {
                '\\' => self.roff += "\\e",
                '-' => self.roff += "\\-",
                '\'' => self.roff += "\\(aq",
                '.' if self.roff.ends_with('\n') => self.roff += "\\&.",
                c => self.roff.push(c),
            }
        }
    }
}
