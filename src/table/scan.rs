//! One pass over a rank's files.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Options;
use super::delimited::Delimited;
use super::fault::Problem;
use super::layout::{Format, Layout, open_below};
use super::libsvm::Libsvm;
use super::lines::{Fingerprint, Lines};

const ROWS_PER_PROGRESS_UPDATE: u64 = 256;

/// Every `parts`-th row, from row `part` on. Dealing rows out in turn needs no seeking, which
/// neither gzip nor a line break inside quotes would allow.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub part: usize,
    pub parts: usize,
}

impl Share {
    pub const ALL: Self = Self { part: 0, parts: 1 };
}

/// What a pass saw of the files as a whole, whichever rows it took.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Pass {
    pub rows: u64,
    pub fingerprints: Vec<Fingerprint>,
    pub notes: Vec<String>,
}

enum Source {
    Delimited { rows: Box<Delimited>, width: usize, first_line: u64 },
    Libsvm(Box<Libsvm>),
}

/// A row that has been found but not yet split.
pub(super) struct RawRow<'a> {
    /// The row's place among the rows of all files.
    pub index: u64,
    pub file: usize,
    pub line: u64,
    source: &'a mut Source,
}

impl RawRow<'_> {
    /// Gives `each` every cell and its *slot*, which is the index of its column among all of the file's
    /// columns, including those that the options leave out.
    pub fn cells(
        &mut self,
        mut each: impl FnMut(usize, &str) -> Result<(), String>,
    ) -> Result<(), String> {
        let (rows, width, first_line) = match self.source {
            Source::Libsvm(rows) => return rows.split(each),
            Source::Delimited { rows, width, first_line } => (rows, *width, *first_line),
        };
        let mut count = 0;
        for (slot, cell) in rows.split()?.enumerate() {
            if slot < width {
                each(slot, cell)?;
            }
            if slot < width || !cell.is_empty() {
                count = slot + 1;
            }
        }
        if count == width {
            return Ok(());
        }
        Err(format!(
            "the number of cells is {count} here and {width} on line {first_line}; if the table \
             starts elsewhere or has another delimiter, pass --skip-lines or --delimiter"
        ))
    }
}

/// Calls `each` for the rows of `share`. If `each` fails, the file and line are added to its error.
pub(super) fn scan(
    files: &[(PathBuf, Layout)],
    options: &Options,
    share: Share,
    mut each: impl FnMut(RawRow<'_>) -> Result<(), String>,
) -> Result<Pass, Problem> {
    let mut pass = Pass::default();
    for (file, (path, layout)) in files.iter().enumerate() {
        let mut source = Source::new(open_below(path, layout.lines_above, options)?, layout);
        let mut reported = 0;
        let mut report = |lines: &Lines| {
            let read = lines.fingerprint().bytes;
            options.progress.advance(read - std::mem::replace(&mut reported, read));
        };
        let (mut totals, mut last_line) = (None, 0);
        while let Some(line) = source.advance()? {
            if pass.rows % share.parts as u64 == share.part as u64 {
                let row = RawRow { index: pass.rows, file, line, source: &mut source };
                each(row).map_err(|cause| source.lines().fault(line, cause))?;
            }
            if totals.is_none() && source.starts_with_total() {
                totals = Some(line);
            }
            (pass.rows, last_line) = (pass.rows + 1, line);
            if pass.rows % ROWS_PER_PROGRESS_UPDATE == 0 {
                report(source.lines());
            }
        }
        let lines = source.lines();
        // If an earlier row also starts with a word such as "Total", that word is only a category.
        if totals == Some(last_line) && !options.keep_totals {
            let cause = "this looks like a row of totals; delete it, or pass --keep-totals";
            return Err(lines.fault(last_line, cause));
        }
        if lines.guessed_windows_1252() {
            let note = "this is not UTF-8, so it is read as Windows-1252 (see --encoding)";
            pass.notes.push(format!("{}: {note}", layout.name));
        }
        report(lines);
        pass.fingerprints.push(lines.fingerprint());
    }
    Ok(pass)
}

impl Source {
    fn new(lines: Lines, layout: &Layout) -> Self {
        match layout.format {
            Format::Delimited { delimiter, ref names, first_line } => {
                let rows = Box::new(Delimited::new(lines, delimiter));
                Self::Delimited { rows, width: names.len(), first_line }
            }
            Format::Libsvm => Self::Libsvm(Box::new(Libsvm::new(lines))),
        }
    }

    fn advance(&mut self) -> Result<Option<u64>, Problem> {
        match self {
            Self::Delimited { rows, .. } => rows.advance(),
            Self::Libsvm(rows) => rows.advance(),
        }
    }

    fn lines(&self) -> &Lines {
        match self {
            Self::Delimited { rows, .. } => &rows.lines,
            Self::Libsvm(rows) => &rows.lines,
        }
    }

    fn starts_with_total(&self) -> bool {
        let Self::Delimited { rows, .. } = self else { return false };
        let mut phrases = rows.text().split([',', ';', '\t', '|', '"', ':']).map(str::trim);
        phrases.find(|phrase| !phrase.is_empty()).is_some_and(|first| {
            ["total", "totals", "grand total", "sum"].iter().any(|w| first.eq_ignore_ascii_case(w))
        })
    }
}
