//! YAML with every scalar kept as it is written: read as numbers, the IDs 0710, 0x8086 and 1e03 would change.

use std::collections::HashMap;

use serde_json::{Map, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use crate::error::{Error, Result};

const MAX_DEPTH: usize = 100;
/// Counted with aliases expanded, since a few lines of them can stand for gigabytes.
const MAX_BYTES: usize = 64 << 20;

pub(super) fn parse(text: &str) -> Result<Vec<Value>> {
    let mut reader =
        Reader { parser: Parser::new_from_str(text), anchors: HashMap::new(), bytes: 0, line: 1 };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            Event::StreamEnd => return Ok(documents),
            Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => {}
            event => documents.push(reader.node(event, 0)?),
        }
    }
}

struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    /// Each with its size.
    anchors: HashMap<usize, (Value, usize)>,
    bytes: usize,
    line: usize,
}

impl Reader<'_> {
    fn next(&mut self) -> Result<Event> {
        let (event, marker) = self.parser.next_token().map_err(|error| {
            Error::usage(format!("not valid YAML: {} at line {}", error.info(), error.marker().line()))
        })?;
        self.line = marker.line();
        Ok(event)
    }

    fn error(&self, what: &str) -> Error {
        Error::usage(format!("line {}: {what}", self.line))
    }

    fn node(&mut self, event: Event, depth: usize) -> Result<Value> {
        if depth > MAX_DEPTH || self.bytes > MAX_BYTES {
            return Err(self.error("it nests or repeats far more than any config does"));
        }
        let before = self.bytes;
        self.bytes += size_of::<Value>();
        let (value, anchor) = match event {
            Event::Scalar(text, style, anchor, _) => {
                self.bytes += text.len();
                let null =
                    style == TScalarStyle::Plain && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                (if null { Value::Null } else { text.into() }, anchor)
            }
            Event::SequenceStart(anchor, _) => (self.sequence(depth)?.into(), anchor),
            Event::MappingStart(anchor, _) => (self.mapping(depth)?.into(), anchor),
            Event::Alias(anchor) => {
                let known = self.anchors.get(&anchor).cloned();
                let (value, bytes) = known.ok_or_else(|| self.error("an alias refers to itself"))?;
                self.bytes += bytes;
                return Ok(value);
            }
            _ => return Err(self.error("a value is missing")),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, (value.clone(), self.bytes - before));
        }
        Ok(value)
    }

    fn sequence(&mut self, depth: usize) -> Result<Vec<Value>> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(items),
                event => items.push(self.node(event, depth + 1)?),
            }
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<Map<String, Value>> {
        let mut map = Map::new();
        loop {
            let key = match self.next()? {
                Event::MappingEnd => break,
                event => self.node(event, depth + 1)?,
            };
            let Value::String(key) = key else { return Err(self.error("a key is not text")) };
            if map.contains_key(&key) {
                let error = self.error(&format!("{key:?} is there twice"));
                return Err(error.help("remove one, or put a line of `---` between resources"));
            }
            let event = self.next()?;
            map.insert(key, self.node(event, depth + 1)?);
        }
        let merged = match map.remove("<<") {
            Some(Value::Array(maps)) => maps,
            one => Vec::from_iter(one),
        };
        for (key, value) in merged.iter().filter_map(Value::as_object).flatten() {
            map.entry(key).or_insert_with(|| value.clone());
        }
        Ok(map)
    }
}
