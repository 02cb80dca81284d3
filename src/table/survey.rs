//! The first pass, which surveys what kinds of cell each column holds. The ranks then merge their surveys.

use std::collections::HashMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::cell::{self, Spelling};
use super::fault::{Problem, quoted};
use super::layout::Layout;
use super::scan::{Pass, Share, scan};
use super::selection::{Role, Selection};
use super::{MAX_CATEGORIES, Options};
use crate::error::printable;

/// A column of both numbers and words is taken as text only if it has at least this many distinct words.
/// With fewer, the column may well be numeric, and its words may be ways of saying "unknown".
const FEWEST_WORDS_OF_MIXED_TEXT: usize = 10;

/// A cell kept as evidence for a message. The earliest sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Sighting {
    /// The rank whose own files hold the cell, or 0 if the ranks share their files.
    pub owner: usize,
    pub file: usize,
    pub line: u64,
    /// The cell's text, already made safe to print.
    pub cell: String,
}

impl Sighting {
    /// Stands for a cell that another federated party keeps to itself. It sorts after this party's own
    /// cells, and by `order` among others of its kind.
    pub fn at_another_party(order: u64) -> Self {
        Self { owner: usize::MAX, file: 0, line: order, cell: "…".to_owned() }
    }
}

/// What has been seen in one slot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tally {
    /// The number of cells that are not missing.
    pub filled: u64,
    /// The number of cells that are neither bare nor decorated numbers.
    pub words: u64,
    /// The distinct cells that are not bare numbers, each with its number of rows. In a categorical slot,
    /// this has all distinct cells.
    pub categories: HashMap<String, u64>,
    /// Federated parties pool only their common categories, so each party judges its own words' variety.
    pub is_varied_at_a_party: bool,
    pub firsts: Vec<(Spelling, Sighting)>,
}

impl Tally {
    /// The earliest cell with a spelling that is `wanted`.
    pub fn first(&self, wanted: impl Fn(Spelling) -> bool) -> Option<&Sighting> {
        self.firsts.iter().filter(|(spelling, _)| wanted(*spelling)).map(|(_, seen)| seen).min()
    }

    /// Whether there are enough distinct words for a column that also has numbers to be text.
    pub fn is_varied(&self) -> bool {
        self.is_varied_at_a_party || self.categories.len() >= FEWEST_WORDS_OF_MIXED_TEXT
    }

    fn count(&mut self, cell: &str, is_categorical: bool, sighting: impl FnOnce() -> Sighting) {
        self.filled += 1;
        let spelling = if is_categorical { Spelling::Word } else { cell::spelling(cell) };
        if !self.firsts.iter().any(|(seen, _)| *seen == spelling) {
            self.firsts.push((spelling, sighting()));
        }
        self.words += u64::from(spelling == Spelling::Word);
        if spelling.is_word() {
            let cell = cell::composed(cell);
            match self.categories.get_mut(&*cell) {
                Some(rows) => *rows += 1,
                None => drop(self.categories.insert(cell.into_owned(), 1)),
            }
        }
    }

    fn absorb(&mut self, other: Self) {
        self.filled += other.filled;
        self.words += other.words;
        // Once over the limit, the table will be refused whatever else is in it.
        if self.categories.len() <= MAX_CATEGORIES {
            for (category, rows) in other.categories {
                *self.categories.entry(category).or_default() += rows;
            }
        }
        self.firsts.extend(other.firsts);
        self.firsts.sort_unstable();
        self.firsts.dedup_by_key(|(spelling, _)| *spelling);
    }
}

/// A tally for each slot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Survey(pub Vec<Tally>);

impl Survey {
    pub fn take(
        files: &[(PathBuf, Layout)],
        options: &Options,
        selection: &Selection,
        (owner, share): (usize, Share),
    ) -> Result<(Self, Pass), Problem> {
        let mut tallies = vec![Tally::default(); selection.least_slots()];
        let pass = scan(files, options, share, |mut row| {
            let (file, line) = (row.file, row.line);
            row.cells(|slot, cell| {
                if slot >= tallies.len() {
                    tallies.resize_with(slot + 1, Tally::default);
                }
                if selection.role(slot) == Role::Unused || cell::is_missing(cell, &options.missing)
                {
                    return Ok(());
                }
                let sighting = || Sighting { owner, file, line, cell: printable(cell) };
                tallies[slot].count(cell, selection.categorical.contains(&slot), sighting);
                check_category_limit(&tallies[slot], selection, slot)
            })
        })?;
        Ok((Self(tallies), pass))
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.0.resize_with(self.0.len().max(other.0.len()), Tally::default);
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| ours.absorb(theirs));
        self
    }
}

pub(super) fn check_category_limit(
    tally: &Tally,
    selection: &Selection,
    slot: usize,
) -> Result<(), String> {
    if tally.categories.len() <= MAX_CATEGORIES {
        return Ok(());
    }
    let name = quoted(&selection.name(slot));
    Err(format!("column {name} is over the limit of {MAX_CATEGORIES} categories; --ignore it"))
}
