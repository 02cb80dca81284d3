//! Decides the kind of each column and the decimal mark from a survey.
//!
//! If the cells allow two readings, it does not guess. It returns an error that shows the cells and names
//! the option that settles the matter.

use std::collections::HashMap;

use super::cell::{self, Mark, Spelling};
use super::delimited::Delimiter;
use super::fault::{Problem, argument, quoted};
use super::layout::{Format, Layout};
use super::selection::{Role, Selection};
use super::survey::{Sighting, Survey, Tally, check_category_limit};
use super::{Column, Options};

pub(super) struct Judge<'a> {
    /// Each rank's files, for messages about cells that other ranks read.
    pub layouts: &'a [Vec<Layout>],
    pub selection: &'a Selection,
    pub options: &'a Options,
    /// In a federated group, the fewest rows of a category that the survey lists.
    pub min_rows: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Verdict {
    pub mark: Mark,
    /// The columns in use, each with its slot.
    pub columns: Vec<(usize, Column)>,
    /// The slots of text in which some cells look like numbers. The survey did not keep those cells as
    /// categories.
    pub mixed: Vec<usize>,
    pub notes: Vec<String>,
}

impl Judge<'_> {
    pub fn decide(&self, survey: &Survey, rows: u64) -> Result<Verdict, Problem> {
        let (mut columns, mut mixed, mut notes) = (Vec::new(), Vec::new(), Vec::new());
        let mut numeric = Vec::new();
        for (slot, tally) in survey.0.iter().enumerate() {
            let absent = tally.filled == 0 && self.selection.exists_only_if_filled(slot);
            if absent || self.selection.role(slot) == Role::Unused {
                continue;
            }
            check_category_limit(tally, self.selection, slot)?;
            let name = self.selection.name(slot);
            let mut filled = tally.filled;
            let categories = if self.is_text(slot, tally, &name)? {
                if let Some(number) = tally.first(|spelling| spelling != Spelling::Word) {
                    let column = quoted(&name);
                    notes.push(self.at(number, &format!("is text, like most of column {column}")));
                    mixed.push(slot);
                } else if let Some(min_rows) = self.min_rows {
                    filled = tally.categories.values().copied().fold(0, u64::saturating_add);
                    notes.extend(note_rare_rows(
                        &name,
                        tally.filled.saturating_sub(filled),
                        min_rows,
                    ));
                }
                let mut categories: Vec<String> = tally.categories.keys().cloned().collect();
                categories.sort_unstable();
                notes.extend(note_near_twins(&name, &categories));
                Some(categories)
            } else {
                numeric.push(tally);
                None
            };
            columns.push((slot, Column { name, missing: rows.saturating_sub(filled), categories }));
        }
        let mark = self.decimal_mark(&numeric, &mut notes)?;
        Ok(Verdict { mark, columns, mixed, notes })
    }

    fn is_text(&self, slot: usize, tally: &Tally, name: &str) -> Result<bool, Problem> {
        let is_weight = self.selection.role(slot) == Role::Weight;
        let Some(word) = tally.first(Spelling::is_word) else {
            return Ok(self.selection.categorical.contains(&slot));
        };
        let mostly_words = tally.words > tally.filled / 2;
        if !is_weight && (tally.words == tally.filled || (mostly_words && tally.is_varied())) {
            return Ok(true);
        }
        let as_text = format!("--categorical {} to take the column as text", argument(name));
        let (name, as_missing) = (quoted(name), argument(&word.cell));
        Err(match tally.first(|spelling| spelling != Spelling::Word) {
            _ if is_weight => self.at(word, &format!("is in the weight column {name}")),
            Some(number) if mostly_words => {
                let fix = format!("pass {as_text}, or --missing for each word, like {as_missing}");
                self.at(number, &format!("is a number among the words of column {name}; {fix}"))
            }
            _ if tally.first(|spelling| spelling == Spelling::Decorated) == Some(word) => {
                let fix = format!("write the bare number, or pass {as_text}");
                self.at(word, &format!("in column {name} is a number with a unit or sign; {fix}"))
            }
            _ => {
                let fix = format!("correct it, or pass --missing {as_missing}, or {as_text}");
                self.at(word, &format!("is not a number, unlike most of column {name}; {fix}"))
            }
        })
    }

    /// The whole table has one decimal mark. So a single number that shows the mark, such as `1.5`, decides
    /// how to read every ambiguous number, such as `1.234`.
    fn decimal_mark(&self, numeric: &[&Tally], notes: &mut Vec<String>) -> Result<Mark, Problem> {
        let first = |wanted| numeric.iter().filter_map(|t| t.first(|s| s == wanted)).min();
        let [point, comma] = [Mark::Point, Mark::Comma].map(|mark| first(Spelling::Only(mark)));
        let mark = match (self.options.mark()?, point, comma) {
            (Some(Mark::Point), _, Some(other)) | (Some(Mark::Comma), Some(other), _) => {
                return Err(self.at(other, "is not a number with the mark that --decimal gives"));
            }
            (Some(mark), ..) => return Ok(mark),
            (None, Some(point), Some(comma)) => {
                let (earlier, later) = (point.min(comma), point.max(comma));
                let earlier = format!("{} in {}", quoted(&earlier.cell), self.place(earlier));
                let fix = "correct one, or pass --categorical for a column that is text";
                let problem = format!("has another decimal mark than {earlier}; {fix}");
                return Err(self.at(later, &problem));
            }
            (None, Some(_), None) => Mark::Point,
            (None, None, Some(_)) => Mark::Comma,
            (None, None, None) => {
                // `1.234` is in doubt only in a table with semicolons, since countries that group thousands
                // with points save their tables with semicolons.
                let points =
                    first(Spelling::Ambiguous(Mark::Point)).filter(|_| self.has_semicolons());
                if let Some(unclear) = first(Spelling::Ambiguous(Mark::Comma)).or(points) {
                    let fix = "pass --decimal . or --decimal ,";
                    return Err(self.at(unclear, &format!("may have decimals or thousands; {fix}")));
                }
                Mark::Point
            }
        };
        let grouping = if mark == Mark::Point { Mark::Comma } else { Mark::Point };
        let grouped = first(Spelling::Ambiguous(grouping));
        notes.extend(grouped.map(|seen| self.at(seen, "is read as thousands, not decimals")));
        Ok(mark)
    }

    fn has_semicolons(&self) -> bool {
        self.layouts.iter().flatten().any(|layout| {
            matches!(layout.format, Format::Delimited { delimiter: Delimiter::Byte(b';'), .. })
        })
    }

    fn place(&self, seen: &Sighting) -> String {
        match self.layouts.get(seen.owner) {
            Some(files) => format!("{}, line {}", files[seen.file].name, seen.line),
            None => "another party's file".to_owned(),
        }
    }

    fn at(&self, seen: &Sighting, predicate: &str) -> Problem {
        format!("{}: {} {predicate}", self.place(seen), quoted(&seen.cell))
    }
}

fn note_rare_rows(name: &str, rows: u64, min_rows: u64) -> Option<String> {
    let rule = format!("categories with fewer than {min_rows} rows count as missing");
    (rows > 0).then(|| format!("in column {}, {rule} (rows: {rows})", quoted(name)))
}

/// Notes two categories that are probably two spellings of the same category. Only the user can tell, so
/// both are kept.
fn note_near_twins(name: &str, categories: &[String]) -> Option<String> {
    let mut seen = HashMap::new();
    categories.iter().find_map(|category| {
        let twin = seen.insert(cell::folded(category), category)?;
        let (name, twin, category) = (quoted(name), quoted(twin), quoted(category));
        Some(format!("column {name} has both {twin} and {category}, which count as two categories"))
    })
}
