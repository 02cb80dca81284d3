//! Rows of CSV and TSV.
//!
//! The `csv` crate splits rows into cells, but it accepts any input: a stray quote would swallow the
//! lines after it unnoticed. So this module first finds where each row ends. That also lets a rank skip
//! other ranks' rows without splitting them.

use std::collections::VecDeque;

use csv::{ReaderBuilder, StringRecord, Terminator};
use serde::{Deserialize, Serialize};

use super::MAX_LINE_BYTES;
use super::fault::Problem;
use super::lines::Lines;

/// What lies between two cells.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Delimiter {
    Byte(u8),
    /// Any run of spaces and tabs, as in columns that are lined up.
    Padding,
}

#[derive(Clone, Copy, PartialEq)]
enum Within {
    CellStart,
    PlainCell,
    Quotes,
    /// After a quote that either closes the cell or is the first of a pair.
    QuoteInQuotes,
}

pub(super) struct Delimited {
    pub lines: Lines,
    delimiter: char,
    is_padded: bool,
    line: String,
    /// The current row, which may span lines.
    row: String,
    first_line: u64,
    parser: csv::Reader<VecDeque<u8>>,
    cells: StringRecord,
}

impl Delimited {
    pub fn new(lines: Lines, delimiter: Delimiter) -> Self {
        let (byte, is_padded) = match delimiter {
            Delimiter::Byte(byte) => (byte, false),
            Delimiter::Padding => (b' ', true),
        };
        let parser = ReaderBuilder::new()
            .delimiter(byte)
            .terminator(Terminator::Any(b'\n'))
            .has_headers(false)
            .flexible(true)
            // An empty first line keeps the parser from looking for a byte-order mark in the first row.
            .from_reader(VecDeque::from([b'\n']));
        let (line, row, cells) = Default::default();
        Self { lines, delimiter: byte.into(), is_padded, line, row, first_line: 0, parser, cells }
    }

    /// Moves to the next row that is not blank, and returns the line on which it starts.
    pub fn advance(&mut self) -> Result<Option<u64>, Problem> {
        while self.lines.read(&mut self.line)? {
            self.first_line = self.lines.number();
            if self.is_padded || self.line.contains('"') {
                self.gather_quoted_row()?;
            } else {
                std::mem::swap(&mut self.row, &mut self.line);
            }
            if !self.row.chars().all(|c| c == self.delimiter || c == '"' || c.is_whitespace()) {
                return Ok(Some(self.first_line));
            }
        }
        Ok(None)
    }

    /// Takes lines until no quote is open. Spaces before a cell are dropped on the way, since the
    /// parser would take a quote after them for text.
    fn gather_quoted_row(&mut self) -> Result<(), Problem> {
        self.row.clear();
        let mut within = Within::CellStart;
        // Where the current cell began, once it has run over a line's end.
        let mut opened_on = None;
        loop {
            for c in self.line.chars() {
                let is_padding = self.is_padded && within != Within::Quotes && " \t".contains(c);
                let c = if is_padding { ' ' } else { c };
                within = match (within, c) {
                    (Within::CellStart, _) if is_padding => continue,
                    (Within::Quotes, '"') => Within::QuoteInQuotes,
                    (Within::Quotes, _) => Within::Quotes,
                    (Within::CellStart | Within::QuoteInQuotes, '"') => Within::Quotes,
                    _ if c == self.delimiter => {
                        opened_on = None;
                        Within::CellStart
                    }
                    (Within::CellStart, ' ') => continue,
                    _ => match opened_on {
                        Some(line) if c != ' ' => return Err(self.unclosed_quote(line)),
                        _ => Within::PlainCell,
                    },
                };
                self.row.push(c);
            }
            if self.is_padded && within == Within::CellStart {
                self.row.pop();
            }
            if within != Within::Quotes {
                return Ok(());
            }
            let line = *opened_on.get_or_insert(self.lines.number());
            if self.row.len() > MAX_LINE_BYTES || !self.lines.read(&mut self.line)? {
                return Err(self.unclosed_quote(line));
            }
            self.row.push('\n');
        }
    }

    fn unclosed_quote(&self, line: u64) -> Problem {
        self.lines.fault(line, "a cell opens with a quote that is not closed")
    }

    /// The text of the current row.
    pub fn text(&self) -> &str {
        &self.row
    }

    /// The cells of the current row, without spaces around them.
    pub fn split(&mut self) -> Result<impl Iterator<Item = &str>, Problem> {
        self.parser.get_mut().extend(self.row.as_bytes());
        self.parser.get_mut().push_back(b'\n');
        let parsed = self.parser.read_record(&mut self.cells);
        parsed.map_err(|cause| self.lines.fault(self.first_line, cause))?;
        Ok(self.cells.iter().map(str::trim))
    }
}
