//! Works out from a file's first rows how it is written and where its data starts.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::cell::Spelling;
use super::delimited::{Delimited, Delimiter};
use super::fault::{Problem, file_name, quoted};
use super::lines::Lines;
use super::{MAX_COLUMNS, Options, cell, libsvm};

/// In order of preference. The comma is last since it also turns up inside numbers and text.
const DELIMITERS: [u8; 4] = *b"\t;|,";

const SAMPLE_ROWS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    pub name: String,
    pub bytes: u64,
    /// The lines before the first row of data.
    pub lines_above: u64,
    pub format: Format,
    /// Whether the row that was taken as the header could as well be data.
    pub is_header_guessed: bool,
    /// What was assumed, for the user to check.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Format {
    Delimited { delimiter: Delimiter, names: Vec<String>, first_line: u64 },
    Libsvm,
}

struct SampleRow {
    first_line: u64,
    last_line: u64,
    cells: Vec<String>,
}

/// A delimiter, and the first rows of the file as that delimiter splits them.
type Sample = (Delimiter, Vec<SampleRow>);

impl SampleRow {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn first_number(&self) -> Option<&String> {
        self.cells.iter().find(|cell| !cell.is_empty() && !cell::is_word(cell))
    }
}

impl Layout {
    pub fn detect(path: &Path, options: &Options) -> Result<Self, Problem> {
        let name = file_name(path);
        let metadata = path.metadata().map_err(|cause| format!("{name}: {cause}"))?;
        if metadata.is_dir() {
            return Err(format!("{name}: this is a directory; name the files in it"));
        } else if !metadata.is_file() {
            return Err(format!("{name}: a table is read twice, so it must be a file, not a pipe"));
        }
        let lines_above = options.skip_lines.unwrap_or(0);
        let open = || open_below(path, lines_above, options);
        let (bytes, format) = (metadata.len(), Format::Libsvm);
        let mut layout =
            Self { name, bytes, lines_above, format, is_header_guessed: false, notes: Vec::new() };

        let (delimiter, rows) = match options.delimiter_byte()? {
            Some(b' ') => guess_spacing(open)?,
            Some(byte) => (Delimiter::Byte(byte), sample(open()?, Delimiter::Byte(byte))?),
            None if is_libsvm(open()?)? => return Ok(layout),
            None => guess_delimiter(open)?,
        };
        if rows.is_empty() {
            return Err(format!("{}: the file has no header and no rows", layout.name));
        }
        if options.delimiter.is_none() && is_spaced(&rows) {
            let fix = "pass --delimiter ' ', or --delimiter , to take each line as one cell";
            return Err(layout.at(&rows[0], format!("cells seem to be parted by spaces; {fix}")));
        }
        let rows = &rows[layout.pass_titles(&rows, options)..];
        let first = &rows[0];
        let names = layout.name_columns(first, &rows[1..], options)?;
        layout.format = Format::Delimited { delimiter, names, first_line: first.first_line };
        Ok(layout)
    }

    /// Skips any titles above the table, and returns the index of the table's first row.
    fn pass_titles(&mut self, rows: &[SampleRow], options: &Options) -> usize {
        if options.skip_lines.is_some() || options.header == Some(false) {
            return 0;
        }
        let full = rows.iter().map(SampleRow::filled).max().unwrap_or(0).min(usual_width(rows).0);
        let partial = rows.iter().take_while(|row| row.filled() < full).count();
        let blank_line_above = |row: usize| rows[row].first_line > rows[row - 1].last_line + 1;
        let set_apart = (1..=partial).rfind(|&row| blank_line_above(row)).unwrap_or(0);
        let is_title = |row: &&SampleRow| 2 * row.filled() <= full || row.cells[0].starts_with('#');
        let titles = set_apart + rows[set_apart..partial].iter().take_while(is_title).count();

        // Titles must have a header below them. Otherwise they are short rows of data, or a short header.
        if titles == 0 || (options.header.is_none() && rows[titles].first_number().is_some()) {
            return 0;
        }
        self.notes.push(self.at(&rows[titles], "this is the header; lines above it are skipped"));
        titles
    }

    fn name_columns(
        &mut self,
        first: &SampleRow,
        below: &[SampleRow],
        options: &Options,
    ) -> Result<Vec<String>, Problem> {
        if first.cells.len() > MAX_COLUMNS {
            return Err(self.at(first, format!("this is over the limit of {MAX_COLUMNS} columns")));
        }
        let is_name =
            |cell: &&String| !cell::is_missing(cell, &options.missing) && cell::is_word(cell);
        let word = first.cells.iter().find(is_name);
        let has_header = match (options.header, first.first_number(), word) {
            (Some(has_header), ..) => has_header,
            (None, None, _) => self.are_words_a_header(first, below, options),
            (None, Some(_), None) => {
                let note = "this row is all numbers, so it is data (if not, pass --header yes)";
                self.notes.push(self.at(first, note));
                false
            }
            (None, Some(number), Some(word)) => {
                let (number, word) = (quoted(number), quoted(word));
                let doubt = format!("with both {word} and {number}, this may be a header or data");
                return Err(self.at(first, format!("{doubt}; pass --header yes or --header no")));
            }
        };
        let numbered = |index: usize| format!("column {}", index + 1);
        if !has_header {
            self.lines_above = first.first_line - 1;
            return Ok((0..first.cells.len()).map(numbered).collect());
        }
        self.lines_above = first.last_line;
        // Empty cells at the end of the header count as columns only if some row has a value under them.
        // Otherwise they come from a delimiter at the end of each line.
        let end = |row: &SampleRow| {
            let mut cells = row.cells.iter().take(first.cells.len());
            cells.rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
        };
        let width = below.iter().map(end).fold(end(first), usize::max);
        let name = |(index, cell): (usize, &String)| match cell.as_str() {
            "" => numbered(index),
            name => cell::composed(name).into_owned(),
        };
        Ok(first.cells[..width].iter().enumerate().map(name).collect())
    }

    /// Decides whether a first row without numbers is a header. That is certain only if one of its words
    /// stands above numbers, so every other decision gets a note.
    fn are_words_a_header(
        &mut self,
        first: &SampleRow,
        below: &[SampleRow],
        options: &Options,
    ) -> bool {
        // Files that were joined end to end repeat their header.
        let rows = || below.iter().filter(|row| row.cells != first.cells);
        let under = |slot: usize| rows().filter_map(move |row| row.cells.get(slot));
        let is_value = |cell: &&String| !cell::is_missing(cell, &options.missing);
        let is_text = |cell: &&String| cell::spelling(cell) == Spelling::Word;
        let words = || first.cells.iter().enumerate().filter(|(_, cell)| is_value(cell));
        let is_above_numbers = |(slot, word)| {
            let values = || under(slot).filter(is_value);
            is_text(&word) && 2 * values().filter(is_text).count() < values().count()
        };
        if below.is_empty() || words().any(is_above_numbers) {
            return true;
        }
        let is_data = words().all(|(slot, word)| under(slot).any(|cell| cell == word));
        let note = if is_data {
            "each word here recurs in its column, so this is data (if not, pass --header yes)"
        } else {
            "this row of words is taken as the header (if it is data, pass --header no)"
        };
        self.notes.push(self.at(first, note));
        self.is_header_guessed = !is_data;
        !is_data
    }

    /// Puts the file's name and the row's line before the text of an error or a note.
    fn at(&self, row: &SampleRow, text: impl Display) -> String {
        format!("{}, line {}: {text}", self.name, row.first_line)
    }
}

/// The file's lines after the first `lines_above`.
pub(super) fn open_below(
    path: &Path,
    lines_above: u64,
    options: &Options,
) -> Result<Lines, Problem> {
    let mut lines = Lines::open(path, options.text_encoding()?)?;
    let mut line = String::new();
    while lines.number() < lines_above && lines.read(&mut line)? {}
    Ok(lines)
}

/// Decides by the first line that has more than a label or a comment. A line with less fits either format.
fn is_libsvm(mut lines: Lines) -> Result<bool, Problem> {
    let mut line = String::new();
    while lines.fingerprint().bytes < SAMPLE_BYTES as u64 && lines.read(&mut line)? {
        let content = libsvm::content(&line);
        if !content.is_empty() && content.parse::<f32>().is_err() {
            return Ok(libsvm::is_row(&line));
        }
    }
    Ok(false)
}

/// Reads the file's first rows. A fault after the first row only ends the sample, since it may come from
/// a wrong guess at the delimiter. If the fault is real, the full reading reports it.
fn sample(lines: Lines, delimiter: Delimiter) -> Result<Vec<SampleRow>, Problem> {
    let mut input = Delimited::new(lines, delimiter);
    let (mut rows, mut bytes) = (Vec::new(), 0);
    while rows.len() < SAMPLE_ROWS && bytes < SAMPLE_BYTES {
        let first_line = match input.advance() {
            Ok(Some(line)) => line,
            Err(fault) if rows.is_empty() => return Err(fault),
            _ => break,
        };
        bytes += input.text().len();
        let cells = input.split()?.take(MAX_COLUMNS + 1).map(str::to_owned).collect();
        rows.push(SampleRow { first_line, last_line: input.lines.number(), cells });
    }
    Ok(rows)
}

/// The delimiter that gives the most rows the same number of cells, or a comma for one column.
fn guess_delimiter(open: impl Fn() -> Result<Lines, Problem>) -> Result<Sample, Problem> {
    let (mut best, mut best_count) = (Delimiter::Byte(b','), 0);
    for delimiter in DELIMITERS.map(Delimiter::Byte) {
        let (width, count) = usual_width(&sample(open()?, delimiter).unwrap_or_default());
        if width > 1 && count > best_count {
            (best, best_count) = (delimiter, count);
        }
    }
    Ok((best, sample(open()?, best)?))
}

/// Two spaces in a row may be padding, or may have an empty cell between them. They are padding
/// unless the other reading gives more rows the same number of cells.
fn guess_spacing(open: impl Fn() -> Result<Lines, Problem>) -> Result<Sample, Problem> {
    let single = sample(open()?, Delimiter::Byte(b' '))?;
    let padded = sample(open()?, Delimiter::Padding)?;
    let is_same = single.iter().map(|row| &row.cells).eq(padded.iter().map(|row| &row.cells));
    Ok(match is_same || usual_width(&single).1 > usual_width(&padded).1 {
        true => (Delimiter::Byte(b' '), single),
        false => (Delimiter::Padding, padded),
    })
}

/// The most common number of cells, and how many rows have that number. A tie goes to the wider rows.
fn usual_width(rows: &[SampleRow]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|row| *counts.entry(row.cells.len()).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default()
}

/// Whether the cells seem to be parted by spaces. They do if at least half of the rows are a single cell
/// of text that holds several numbers, or holds a number and padding.
fn is_spaced(rows: &[SampleRow]) -> bool {
    let holds_numbers = |row: &&SampleRow| match &row.cells[..] {
        [only] if cell::is_word(only) => {
            let numbers = only.split_whitespace().filter(|part| !cell::is_word(part)).count();
            numbers >= if only.contains("  ") { 1 } else { 2 }
        }
        _ => false,
    };
    2 * rows.iter().filter(holds_numbers).count() >= rows.len()
}
