//! `allhands sim`: runs groups over faulty links in virtual time, and checks the library's promises.

mod campaign;

use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::cli::progress::show_during;
use crate::cli::{Outcome, usage_error};
use crate::sim::{self, COORDINATOR, Report, Scenario};
use crate::timeline::names_a_page;
use campaign::Summary;

const JSON_FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;
const DEFAULT_SEEDS: Range<u64> = 0..100;
/// In a larger group, only ranks that did not finish get a line.
const MAX_LISTED_RANKS: usize = 16;

/// It exits with 1 if a promise was broken: a wrong result, a rank that hangs, a rank wrongly
/// blamed, or survivors who disagree. An error that a fault explains is no violation.
#[derive(clap::Args)]
pub struct Args {
    /// A scenario in TOML; without one, each seed draws its own
    #[arg(value_name = "SCENARIO")]
    scenario: Option<PathBuf>,

    /// The number of ranks, in place of the scenario's
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::cli::world_size())]
    world_size: Option<usize>,

    /// One seed, or those from A up to but not including B [default: the scenario's, or 0..100]
    #[arg(long, value_name = "A..B", value_parser = parse_seeds)]
    seeds: Option<Range<u64>>,

    /// Print one JSON object in place of the text
    #[arg(long)]
    json: bool,

    /// Write the timeline of a single run: a web page if FILE ends in .html, or else Chrome's trace
    /// format, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let seeds = match text.split_once("..") {
        Some((first, end)) => number(first).zip(number(end)),
        None => number(text).and_then(|seed| Some((seed, seed.checked_add(1)?))),
    };
    let seeds = seeds.map(|(first, end)| first..end).filter(|seeds| !seeds.is_empty());
    seeds.ok_or("seeds look like 7, or 0..1000 with the end above the start")
}

pub fn run(args: Args) -> Outcome {
    let given = args.scenario.as_deref().map(|path| load(path, args.world_size)).transpose()?;
    // `None` stands for the file's own seed.
    let seeds = args.seeds.clone().or(given.is_none().then_some(DEFAULT_SEEDS));
    let scenario_of = |seed: u64| match (&given, &seeds) {
        (Some(given), None) => given.clone(),
        (Some(given), Some(_)) => given.clone().seed(seed),
        (None, _) => Scenario::draw(seed, args.world_size),
    };
    let range = seeds.clone().unwrap_or(0..1);
    let (summary, mut text) = if range.end - range.start == 1 {
        run_one(scenario_of(range.start), range.start, args.trace.as_deref())?
    } else if args.trace.is_some() {
        usage_error("--trace needs a single run: give one seed, or a scenario and no --seeds");
    } else {
        (campaign::run(range, scenario_of), String::new())
    };

    let replay = |seed: u64| args.replay_command(seeds.as_ref().map(|_| seed));
    let Summary { runs, violations, digest, failures, virtual_time } = &summary;
    if args.json {
        let failures = failures
            .iter()
            .map(|(seed, found)| json!({"replay": replay(*seed), "violations": found}));
        let object = json!({
            "format": JSON_FORMAT, "runs": runs, "violations": violations, "digest": format!("{digest:016x}"),
            "virtual_seconds": virtual_time.as_secs_f64(), "failures": failures.collect::<Vec<_>>(),
        });
        text = format!("{object}\n");
    } else {
        for (seed, found) in failures {
            let (found, replay) = (found.join("\nviolation: "), replay(*seed));
            text += &format!("violation: {found}\n  replay: {replay}\n");
        }
        text += &format!("runs: {runs}, with a violation: {violations}, digest: {digest:016x}\n");
    }
    crate::cli::stdout().write_all(text.as_bytes())?;
    Ok(if *violations == 0 { 0 } else { 1 })
}

impl Args {
    fn replay_command(&self, seed: Option<u64>) -> String {
        let quote =
            |path: &PathBuf| format!(" '{}'", path.display().to_string().replace('\'', r"'\''"));
        let parts = [
            self.scenario.as_ref().map(quote),
            self.world_size.map(|size| format!(" -n {size}")),
            seed.map(|seed| format!(" --seeds {seed}")),
        ];
        format!("allhands sim{}", parts.into_iter().flatten().collect::<String>())
    }
}

fn load(path: &Path, world_size: Option<usize>) -> Outcome<Scenario> {
    let in_file = |why: &dyn std::fmt::Display| format!("{path:?}: {why}");
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| in_file(&error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let why = format!("a scenario may have {} MiB at most", MAX_FILE_BYTES >> 20);
        return Err(in_file(&why).into());
    }
    // `decode` switches to UTF-16 if it finds that byte-order mark. Text beyond ASCII can only be
    // in comments, so a bad character does no harm.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(Scenario::from_toml(&text, world_size).map_err(|error| in_file(&error))?)
}

fn run_one(scenario: Scenario, seed: u64, trace: Option<&Path>) -> Outcome<(Summary, String)> {
    let unwritable = |error| format!("cannot write {:?}: {error}", trace.unwrap_or(Path::new("")));
    let file = trace.map(File::create).transpose().map_err(unwritable)?;
    let scenario = scenario.traced(file.is_some());
    let mut outcome = show_during("simulating", || None, || campaign::check(&scenario));
    if let (Ok(Report { run, violations }), Some(file)) = (&mut outcome, file) {
        run.label_timeline(scenario.to_string(), violations.join("\n"));
        if trace.is_some_and(names_a_page) {
            run.write_timeline(file)
        } else {
            run.write_trace(file)
        }
        .map_err(unwritable)?;
    }
    let story = outcome.as_ref().map_or(String::new(), story);
    let mut summary = Summary::default();
    summary.add(seed, outcome);
    Ok((summary, format!("{scenario}\n{story}")))
}

fn story(Report { run, .. }: &Report) -> String {
    let mut lines: Vec<String> =
        run.faults.iter().map(|(time, fault)| format!("at {time:.3?}, {fault}")).collect();
    for (rank, outcome) in run.outcomes.iter().enumerate() {
        lines.push(match outcome {
            sim::Outcome::Finished(()) if run.outcomes.len() > MAX_LISTED_RANKS => continue,
            sim::Outcome::Finished(()) => format!("rank {rank}: finished"),
            sim::Outcome::Failed(error) => format!("rank {rank}: {error:?}"),
            other => format!("rank {rank}: {}", format!("{other:?}").to_lowercase()),
        });
    }
    let (time, mut data, mut control) = (run.duration, 0u64, 0u64);
    for (&(from, to), bytes) in &run.bytes {
        let total = if [from, to].contains(&COORDINATOR) { &mut control } else { &mut data };
        *total += bytes;
    }
    lines.push(format!(
        "{time:.3?} of virtual time; {data} bytes between ranks, {control} with the coordinator\n"
    ));
    lines.join("\n")
}
