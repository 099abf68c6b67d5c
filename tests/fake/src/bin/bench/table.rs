//! The figures as Markdown, a row as soon as it is known.

use std::time::Duration;

use anyhow::Result;

pub(crate) struct Table {
    missed: usize,
}

pub(crate) fn time(time: Duration) -> String {
    match time.as_micros() {
        micros @ ..1000 => format!("{micros} µs"),
        ..1_000_000 => format!("{:.1} ms", time.as_secs_f64() * 1e3),
        _ => format!("{:.1} s", time.as_secs_f64()),
    }
}

fn ratio(figure: Duration, (name, floor): (&str, Duration)) -> String {
    format!("{:.2} × {name} ({})", figure.div_duration_f64(floor), time(floor))
}

impl Table {
    pub(crate) fn begin() -> Result<Self> {
        let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
        let cores = std::thread::available_parallelism()?;
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
        let load = std::fs::read_to_string("/proc/loadavg")?;
        let (model, load) = (model.unwrap_or("an unknown CPU"), load.split(' ').next().unwrap_or_default());
        println!("{cores} cores of {model}, Linux {}, load {load} at the start.\n", release.trim());
        println!("| what | figure | against | target | met |\n|---|---|---|---|---|");
        Ok(Self { missed: 0 })
    }

    pub(crate) fn row(&mut self, what: &str, figure: &str, against: &str, target: &str, met: bool) {
        self.missed += usize::from(!met);
        println!("| {what} | {figure} | {against} | {target} | {} |", if met { "yes" } else { "**no**" });
    }

    /// A figure that helps to read the others, and has no target.
    pub(crate) fn note(&self, what: &str, figure: &str, against: &str) {
        println!("| {what} | {figure} | {against} | | |");
    }

    /// A time beside another, with no target.
    pub(crate) fn beside(&self, what: &str, figure: Duration, floor: (&str, Duration)) {
        self.note(what, &time(figure), &ratio(figure, floor));
    }

    pub(crate) fn memory(&mut self, what: &str, mib: f64, against: &str, limit: f64) {
        self.row(what, &format!("{mib:.1} MiB"), against, &format!("{limit} MiB"), mib <= limit);
    }

    /// A time that may be up to `limit` times that of `floor`.
    pub(crate) fn ratio(&mut self, what: &str, figure: Duration, floor: (&str, Duration), limit: f64) {
        self.row(
            what,
            &time(figure),
            &ratio(figure, floor),
            &format!("{limit} ×"),
            figure <= floor.1.mul_f64(limit),
        );
    }

    pub(crate) fn within(&mut self, what: &str, figure: Duration, limit: Duration) {
        self.row(what, &time(figure), "", &time(limit), figure <= limit);
    }

    pub(crate) fn end(self) {
        println!("\nTargets missed: {}.", self.missed);
    }
}
