//! The collective steps of opening a table. Every step that can fail on one rank ends in an
//! exchange, so that all ranks fail together.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fault::{Problem, quoted};
use super::layout::Layout;
use super::scan::{Pass, Share};
use super::selection::{Role, Selection, check_same_columns};
use super::survey::Survey;
use super::verdict::{Judge, Verdict};
use super::{Options, Table, private};
use crate::aggregate::Split;
use crate::aggregate::agreement::{
    agree_on_min_rows, check_equal, exchange_privately, gather_outcomes,
};
use crate::blocking::Communicator;
use crate::sketch::{Pool, share_columns};
use crate::{Error, ErrorKind, Op, Result};

pub(super) fn open(
    comm: &Communicator,
    paths: Vec<PathBuf>,
    split: Split,
    options: Options,
) -> Result<Table> {
    let (rank, parts) = (comm.rank(), comm.world_size());
    // With own files and a column split, each rank has a table of its own beside the others'.
    let side_by_side = options.own_files && split != Split::Rows;

    let requests = exchange(comm, Ok((split, options.signature())))?;
    check_equal(&requests, |_, _| "other options for the table".to_owned())?;
    let paths = if options.own_files { own_paths(paths, rank) } else { paths };
    let detected = paths.iter().map(|path| Layout::detect(path, &options)).collect();
    let min_rows = comm.block_on(async |comm| agree_on_min_rows(&comm).await)?;
    let is_federated = min_rows.is_some();
    let layouts = exchange_layouts(comm, detected, !options.own_files)?;
    if !options.own_files {
        check_same_files(&layouts, |rank, file| layouts[rank][file].bytes)?;
    }
    let peers = if side_by_side { &layouts[rank..=rank] } else { &layouts[..] };
    let mut selection = select(comm, peers, &options, side_by_side)?;

    let files: Vec<_> = paths.into_iter().zip(layouts[rank].clone()).collect();
    let bytes = layouts[rank].iter().map(|layout| layout.bytes).sum();
    options.progress.expect(bytes);
    let own_rows =
        if options.own_files { (rank, Share::ALL) } else { (0, Share { part: rank, parts }) };
    let mut notes: Vec<String> = layouts.iter().flatten().flat_map(|l| l.notes.clone()).collect();
    let (verdict, passes, rows) = loop {
        options.progress.expect(bytes);
        let (mut survey, pass) = match Survey::take(&files, &options, &selection, own_rows) {
            Ok((survey, pass)) => (survey, Ok(pass)),
            Err(fault) => (Survey::default(), Err(fault)),
        };
        let passes = exchange_parts(comm, pass, "a row cannot be read", |pass| Pass {
            rows: if split == Split::Rows && options.own_files { 0 } else { pass.rows },
            fingerprints: if options.own_files { Vec::new() } else { pass.fingerprints.clone() },
            notes: Vec::new(),
        })?;
        let mut rows = count_rows(&layouts, &passes, &options, side_by_side)?;
        if let Some(min_rows) = min_rows {
            if options.own_files && !side_by_side {
                // The other parties have sent 0 as their rows, so `rows` are this party's own.
                comm.all_reduce(std::slice::from_mut(&mut rows), Op::Sum)?;
            }
            let split = if side_by_side { split } else { Split::Rows };
            survey = comm.block_on(async |comm| {
                private::pool_survey(Pool { comm: &comm, split, min_rows }, survey, &selection)
                    .await
            })?;
        } else if !side_by_side {
            survey = comm.all_reduce_value(survey, Survey::merge)?;
        }
        let judge = Judge { layouts: &layouts, selection: &selection, options: &options, min_rows };
        let verdict = judge.decide(&survey, rows);
        let outline = verdict.as_ref().map(|verdict| (verdict.mixed.len(), verdict.notes.clone()));
        let (outline, cause) = (outline.map_err(Problem::clone), "a column cannot be read");
        let outlines = exchange_parts(comm, outline, cause, |(mixed, _)| (*mixed, Vec::new()))?;
        let verdict = verdict.map_err(|fault| Error::new(ErrorKind::InvalidInput, fault))?;
        notes.extend(outlines.iter().flat_map(|(_, notes)| notes.clone()));
        if outlines.iter().all(|(mixed, _)| *mixed == 0) {
            break (verdict, passes, rows);
        }
        // Survey the files again, and this time keep the categories that look like numbers.
        selection.categorical.extend(verdict.mixed);
    };

    notes.extend(passes.iter().flat_map(|pass| pass.notes.clone()));
    notes.extend(note_same_own_files(&passes).filter(|_| options.own_files && !is_federated));
    let mut seen = BTreeSet::new();
    notes.retain(|note| seen.insert(note.clone()));

    let Verdict { mark, columns, .. } = verdict;
    let selection = &selection;
    let in_role = |role| move |(slot, _): &&(usize, _)| selection.role(*slot) == role;
    let holds_labels = split != Split::Vertical || rank == 0;
    let label = columns.iter().find(in_role(Role::Label)).filter(|_| holds_labels).cloned();
    let mut features: Vec<_> = columns.iter().filter(in_role(Role::Feature)).cloned().collect();
    if split != Split::Rows && !options.own_files {
        let filled: Vec<u64> = features.iter().map(|(_, column)| rows - column.missing).collect();
        features = features.drain(share_columns(&filled, parts).swap_remove(rank)).collect();
    }
    let (slots, columns) = features.into_iter().unzip();
    Ok(Table {
        share: if split == Split::Rows { own_rows.1 } else { Share::ALL },
        fingerprints: passes[rank].fingerprints.clone(),
        weight_slot: selection.weight,
        files,
        options,
        mark,
        rows,
        slots,
        columns,
        label,
        notes,
        is_federated,
    })
}

/// Gathers every rank's value. If any rank has a problem, all ranks get the same error.
fn exchange<T>(comm: &Communicator, outcome: Result<T, Problem>) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned + Send + 'static,
{
    let outcomes = comm.all_gather_value(outcome)?;
    match outcomes[0].as_ref().err() {
        // If all ranks have the same problem, its cause is in the file, so the error blames no rank.
        Some(fault) if outcomes.iter().all(|other| other.as_ref().err() == Some(fault)) => {
            Err(Error::new(ErrorKind::InvalidInput, fault))
        }
        _ => gather_outcomes(outcomes),
    }
}

/// As [`exchange`], for an outcome that may describe rows. A federated party sends only the `public` part
/// of its value, or the `public_cause` of its problem. It keeps its own value whole.
pub(super) fn exchange_parts<T>(
    comm: &Communicator,
    outcome: Result<T, Problem>,
    public_cause: &str,
    public: impl FnOnce(&T) -> T,
) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned + Send + 'static,
{
    if comm.0.federated_min_rows().is_none() {
        return exchange(comm, outcome);
    }
    let sent = outcome.as_ref().map(public).map_err(Problem::clone);
    let mut values =
        comm.block_on(async |comm| exchange_privately(&comm, sent, public_cause).await)?;
    values[comm.rank()] = outcome.map_err(|fault| Error::new(ErrorKind::InvalidInput, fault))?;
    Ok(values)
}

fn exchange_layouts(
    comm: &Communicator,
    mut own: Result<Vec<Layout>, Problem>,
    is_shared: bool,
) -> Result<Vec<Vec<Layout>>> {
    let rank = comm.rank();
    if comm.0.federated_min_rows().is_some() && comm.world_size() > 1 {
        let checksums = own.iter().flatten().map(private::header_checksum);
        let mut others = comm.all_gather_value(Vec::from_iter(checksums))?;
        others.remove(rank);
        own = own.and_then(|own| private::check_headers(&own, &others.concat()).map(|()| own));
    }
    exchange_parts(comm, own, "a file or its header cannot be read", |own| {
        let name = |file| format!("file {file} of rank {rank}");
        let public = |(layout, file)| private::public_layout(layout, name(file), is_shared);
        own.iter().zip(1..).map(public).collect()
    })
}

fn own_paths(paths: Vec<PathBuf>, rank: usize) -> Vec<PathBuf> {
    let fill_in = |path: &Path| Some(path.to_str()?.replace("{rank}", &rank.to_string()).into());
    paths.into_iter().map(|path| fill_in(&path).unwrap_or(path)).collect()
}

/// Resolves the options' names in the files of `peers`, which must all have the same columns.
fn select(
    comm: &Communicator,
    peers: &[Vec<Layout>],
    options: &Options,
    side_by_side: bool,
) -> Result<Selection> {
    let selected = peers.iter().flatten().next().ok_or("no file was given".to_owned());
    let selected = selected.and_then(|first| {
        peers.iter().flatten().try_for_each(|other| check_same_columns(first, other))?;
        Selection::new(first, options, side_by_side)
    });
    let unknown = selected.as_ref().map(|(_, unknown)| unknown.clone());
    let cause = "the columns do not fit the options or the other files";
    let unknown = exchange_parts(comm, unknown.map_err(Problem::clone), cause, Vec::clone)?;
    let selected = match unknown[0].iter().find(|name| unknown.iter().all(|u| u.contains(name))) {
        Some(name) => Err(format!("no rank has a column {}", quoted(name))),
        None => selected.map(|(selection, _)| selection),
    };
    selected.map_err(|fault| Error::new(ErrorKind::InvalidInput, fault))
}

/// Checks that ranks which share files agree on some `evidence(rank, file)` about each.
fn check_same_files<T: PartialEq>(
    layouts: &[Vec<Layout>],
    evidence: impl Fn(usize, usize) -> T,
) -> Result<()> {
    const FIX: &str = "pass --own-files if each rank has files of its own";
    let counts: Vec<usize> = layouts.iter().map(Vec::len).collect();
    check_equal(&counts, |odd, usual| {
        format!("{} files, not {}; {FIX}", counts[odd], counts[usual])
    })?;
    (0..counts[0]).try_for_each(|file| {
        let seen: Vec<T> = (0..layouts.len()).map(|rank| evidence(rank, file)).collect();
        check_equal(&seen, |odd, _| format!("other contents in {}; {FIX}", layouts[odd][file].name))
    })
}

/// Checks that the ranks' passes fit together, and returns the number of rows in the whole table.
fn count_rows(
    layouts: &[Vec<Layout>],
    passes: &[Pass],
    options: &Options,
    side_by_side: bool,
) -> Result<u64> {
    let rows: Vec<u64> = passes.iter().map(|pass| pass.rows).collect();
    if side_by_side {
        check_equal(&rows, |odd, usual| format!("{} rows, not {}", rows[odd], rows[usual]))?;
    } else if options.own_files {
        return Ok(rows.iter().sum());
    } else {
        check_same_files(layouts, |rank, file| passes[rank].fingerprints[file])?;
    }
    Ok(rows[0])
}

fn note_same_own_files(passes: &[Pass]) -> Option<String> {
    let first = &passes[0];
    let twin = (1..passes.len()).find(|&rank| passes[rank].fingerprints == first.fingerprints)?;
    (first.rows > 0).then(|| format!("ranks 0 and {twin} have the same own files, and both count"))
}
