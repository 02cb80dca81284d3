//! The options with which a caller describes what the files do not say about a table.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use encoding_rs::Encoding;

use super::cell::Mark;
use super::fault::{Problem, quoted};

/// How to read a table. The default works everything out from the files.
///
/// All ranks must give the same options. Messages name a field as its command-line flag, such as
/// `--skip-lines`, and with the `cli` feature this type parses those flags as `clap::Args`.
///
/// An entry of `columns`, `ignore` or `categorical` stands for all columns of that name. If there
/// is no such column, the entry is read as several names with commas between them.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args), command(about = None, long_about = None))]
#[non_exhaustive]
pub struct Options {
    /// The column that holds each row's weight
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN"))]
    pub weight: Option<String>,

    /// The column to predict, which is then kept apart from the others
    #[cfg_attr(feature = "cli", arg(skip))]
    pub label: Option<String>,

    /// Read only these columns
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN,...", allow_hyphen_values = true))]
    pub columns: Vec<String>,

    /// Leave these columns out
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN,...", allow_hyphen_values = true))]
    pub ignore: Vec<String>,

    /// Take these columns as categories, whatever they hold
    #[cfg_attr(feature = "cli", arg(long, value_name = "COLUMN,...", allow_hyphen_values = true))]
    pub categorical: Vec<String>,

    /// Take this word as a missing value too (may be repeated)
    #[cfg_attr(feature = "cli", arg(long, value_name = "WORD", allow_hyphen_values = true))]
    pub missing: Vec<String>,

    /// Each rank reads all of its own files, in whose names `{rank}` stands for its rank
    #[cfg_attr(feature = "cli", arg(long))]
    pub own_files: bool,

    /// The character between cells, if not a comma, semicolon, tab or bar
    #[cfg_attr(feature = "cli", arg(long, value_name = "CHAR"))]
    pub delimiter: Option<char>,

    /// The decimal mark: a point or a comma
    #[cfg_attr(feature = "cli", arg(long, value_name = "CHAR"))]
    pub decimal: Option<char>,

    /// The text encoding, such as `windows-1251` or `shift_jis`
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub encoding: Option<String>,

    /// Whether the first row holds the names of the columns
    #[cfg_attr(feature = "cli", arg(
        long,
        value_name = "yes|no",
        value_parser = clap::builder::BoolishValueParser::new(),
        hide_possible_values = true,
    ))]
    pub header: Option<bool>,

    /// The number of lines above the table
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub skip_lines: Option<u64>,

    /// Take a last row that starts with "Total" as data
    #[cfg_attr(feature = "cli", arg(long))]
    pub keep_totals: bool,

    /// Follows this rank's reading
    #[cfg_attr(feature = "cli", arg(skip))]
    pub progress: Progress,
}

impl Options {
    pub(super) fn delimiter_byte(&self) -> Result<Option<u8>, Problem> {
        match self.delimiter {
            None => Ok(None),
            Some(c @ ('\u{1}'..='\u{7f}')) if !"\"\r\n".contains(c) => Ok(Some(c as u8)),
            Some(c) => {
                Err(format!("--delimiter must be ASCII and no quote or line end, not {c:?}"))
            }
        }
    }

    pub(super) fn mark(&self) -> Result<Option<Mark>, Problem> {
        match self.decimal {
            None => Ok(None),
            Some('.') => Ok(Some(Mark::Point)),
            Some(',') => Ok(Some(Mark::Comma)),
            Some(other) => Err(format!("--decimal must be '.' or ',', not {other:?}")),
        }
    }

    pub(super) fn text_encoding(&self) -> Result<Option<&'static Encoding>, Problem> {
        let find = |label: &String| {
            Encoding::for_label_no_replacement(label.as_bytes())
                .ok_or_else(|| format!("--encoding {} is not a known encoding", quoted(label)))
        };
        self.encoding.as_ref().map(find).transpose()
    }

    /// The options as text, without the progress, so that ranks can compare them.
    pub(super) fn signature(&self) -> String {
        format!("{:?}", Self { progress: Progress::default(), ..self.clone() })
    }
}

/// How far one rank has come through a table. A clone can be watched from another thread.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Bytes>);

#[derive(Debug, Default)]
struct Bytes {
    done: AtomicU64,
    expected: AtomicU64,
}

impl Progress {
    /// From 0 to 1, over opening the table and reading it once.
    pub fn fraction(&self) -> f64 {
        (self.0.done.load(Relaxed) as f64 / self.0.expected.load(Relaxed).max(1) as f64).min(1.0)
    }

    pub(super) fn expect(&self, bytes: u64) {
        self.0.expected.fetch_add(bytes, Relaxed);
    }

    pub(super) fn advance(&self, bytes: u64) {
        self.0.done.fetch_add(bytes, Relaxed);
    }
}
