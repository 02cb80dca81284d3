//! Prints the measurements: a table row by row, or JSON at the end.

use std::io::{self, Write};

use serde::Serialize;

use super::work::Collective;
use crate::cli::stdout;

#[derive(Serialize)]
pub struct Row {
    bytes: usize,
    time_us: f64,
    bus_gb_per_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    bare_tcp_us: Option<f64>,
}

impl Row {
    pub fn new(bytes: usize, seconds: f64, bus_bytes: f64, bare_seconds: Option<f64>) -> Self {
        let bare_tcp_us = bare_seconds.filter(|_| bytes > 0).map(|seconds| seconds * 1e6);
        Self { bytes, time_us: seconds * 1e6, bus_gb_per_s: bus_bytes / seconds / 1e9, bare_tcp_us }
    }
}

#[derive(Serialize)]
pub struct Report {
    format: u32,
    collective: String,
    world_size: usize,
    results: Vec<Row>,
    #[serde(skip)]
    is_json: bool,
}

impl Report {
    pub fn start(collective: Collective, world_size: usize, is_json: bool) -> io::Result<Self> {
        if !is_json {
            writeln!(stdout(), "{collective} of f32 on {world_size} ranks, results checked")?;
            writeln!(stdout(), "{:>10} {:>13} {:>10}", "size", "time (µs)", "bus GB/s")?;
        }
        let collective = collective.to_string();
        Ok(Self { format: 1, collective, world_size, results: Vec::new(), is_json })
    }

    pub fn add(&mut self, row: Row) -> io::Result<()> {
        if !self.is_json {
            let Row { bytes, time_us, bus_gb_per_s, bare_tcp_us } = row;
            let bare = bare_tcp_us.map_or(String::new(), |bare| {
                format!("   {:.2} x a bare TCP exchange ({bare:.2} µs)", time_us / bare)
            });
            let size = size_name(bytes);
            writeln!(stdout(), "{size:>10} {time_us:>13.2} {bus_gb_per_s:>10.2}{bare}")?;
        }
        self.results.push(row);
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        if self.is_json { writeln!(stdout(), "{}", serde_json::to_string(&self)?) } else { Ok(()) }
    }
}

fn size_name(bytes: usize) -> String {
    let mut units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let (shift, unit) =
        units.find(|(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift)).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}
