//! Helps to write error messages about a table, by making its cells and names safe to print.

use std::path::Path;

use crate::error::printable;

/// Why a table cannot be read. It stays text until all ranks have heard of it.
pub(super) type Problem = String;

pub(super) fn file_name(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// A cell or a name in quotes, cut to a length that leaves the message readable.
pub(super) fn quoted(text: &str) -> String {
    const SHOWN_CHARS: usize = 60;
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("\"{}…\"", printable(&text[..end])),
        None => format!("\"{}\"", printable(text)),
    }
}

/// A whole name or cell, quoted so that a shell passes it on unchanged.
pub(super) fn argument(text: &str) -> String {
    let text = printable(text);
    match text.contains(['"', '$', '`', '\\', '!']) {
        true => format!("'{}'", text.replace('\'', r"'\''")),
        false => format!("\"{text}\""),
    }
}
