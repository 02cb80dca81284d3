//! Rows of LIBSVM: `label [qid:group] index:value ... [# comment]`.

use super::MAX_COLUMNS;
use super::fault::{Problem, quoted};
use super::lines::Lines;

pub(super) struct Libsvm {
    pub lines: Lines,
    line: String,
    indices: Vec<usize>,
}

/// The part of a line before any comment.
pub(super) fn content(line: &str) -> &str {
    line.split('#').next().unwrap_or(line).trim()
}

/// Whether the line has a label and then an entry. Their values are checked later, when the row is read.
/// So a bad first row gives an error that names it, and is not taken for a header.
pub(super) fn is_row(line: &str) -> bool {
    let mut words = content(line).split_ascii_whitespace();
    let is_label = |word: &str| {
        word.split([',', ':']).all(|part| part.parse::<f32>().is_ok())
            || word.chars().all(char::is_alphanumeric)
    };
    let is_entry = |(index, value): (&str, &str)| {
        (index == "qid" || index.parse::<u64>().is_ok()) && !value.contains([',', ';', '|', ':'])
    };
    words.next().is_some_and(is_label)
        && words.next().and_then(|word| word.split_once(':')).is_some_and(is_entry)
}

impl Libsvm {
    pub fn new(lines: Lines) -> Self {
        Self { lines, line: String::new(), indices: Vec::new() }
    }

    /// Moves to the next row and returns its line.
    pub fn advance(&mut self) -> Result<Option<u64>, Problem> {
        while self.lines.read(&mut self.line)? {
            if !content(&self.line).is_empty() {
                return Ok(Some(self.lines.number()));
            }
        }
        Ok(None)
    }

    /// Gives `each` the label as slot 0, and the value of index i as slot i + 1.
    pub fn split(
        &mut self,
        mut each: impl FnMut(usize, &str) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut words = content(&self.line).split_ascii_whitespace();
        let label = words.next().unwrap_or_default();
        if label.contains([',', ':']) {
            return Err(format!("a row must start with one label, not {}", quoted(label)));
        }
        each(0, label)?;
        self.indices.clear();
        for word in words.filter(|word| !word.starts_with("qid:")) {
            let entry = word.split_once(':').filter(|(_, value)| !value.is_empty());
            let entry = entry.and_then(|(index, value)| Some((index.parse::<u64>().ok()?, value)));
            let (index, value) =
                entry.ok_or_else(|| format!("{} is not index:value", quoted(word)))?;
            if index >= MAX_COLUMNS as u64 {
                return Err(format!("index {index} is over the limit of {MAX_COLUMNS} columns"));
            }
            self.indices.push(index as usize);
            each(index as usize + 1, value)?;
        }
        self.indices.sort_unstable();
        match self.indices.array_windows().find(|[a, b]| a == b) {
            Some([index, _]) => Err(format!("index {index} is given twice")),
            None => Ok(()),
        }
    }
}
