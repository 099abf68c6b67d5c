//! QEMU's monitor: the hand that plugs cards and pulls cables.

use std::io::{BufReader, Write};
use std::net::TcpStream;

use anyhow::{Result, bail, ensure};
use serde_json::{Deserializer, Value, json};

pub(crate) const PORT: u16 = 7001;

/// Runs one QMP command.
pub(crate) fn execute(command: &str, arguments: &Value) -> Result<()> {
    let mut stream = TcpStream::connect(("127.0.0.1", PORT))?;
    writeln!(stream, "{}", json!({ "execute": "qmp_capabilities" }))?;
    writeln!(stream, "{}", json!({ "execute": command, "arguments": arguments, "id": "ours" }))?;
    for message in Deserializer::from_reader(BufReader::new(stream)).into_iter::<Value>() {
        let message = message?;
        ensure!(message["error"].is_null(), "QEMU refused {command}: {}", message["error"]["desc"]);
        if message["id"] == "ours" {
            return Ok(());
        }
    }
    bail!("QEMU did not answer {command}")
}
