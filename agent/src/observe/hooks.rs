//! Whether the programs that the config names are there.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::config::Config;
use crate::model::{HookKind, Issue, Problem};

pub(crate) fn missing_hooks(config: &Config) -> Vec<Problem> {
    let mut problems = Vec::new();
    for rule in &config.rules {
        for (hook, argv) in
            [(HookKind::Prepare, &rule.settings.prepare), (HookKind::Release, &rule.settings.release)]
        {
            if let Some(program) = argv.first()
                && let Err(why) = check(Path::new(program))
            {
                let issue = Issue::HookMissing(hook, program.clone(), why.to_string());
                problems.push(issue.general().of(Some(&rule.origin)));
            }
        }
    }
    problems
}

fn check(program: &Path) -> io::Result<()> {
    let about = program.metadata()?;
    let runs = about.is_file() && about.permissions().mode() & 0o111 != 0;
    if runs { Ok(()) } else { Err(io::Error::other("it is no executable file")) }
}
