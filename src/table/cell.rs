//! Reads one cell of a table as missing, as a number in any of the usual spellings, or as a word.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use unicode_normalization::{UnicodeNormalization, is_nfc};

/// What R, pandas, spreadsheets and databases write for a missing value.
const MISSING: [&str; 14] = [
    "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NAN", "NULL", "null", "None", "\\N",
    "?",
];

/// What separates a number's fraction from its whole part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Mark {
    Point,
    Comma,
}

/// What a cell says about the table's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Spelling {
    /// The same number under either mark: `12`, `1 200`.
    Plain,
    /// A number under one mark only: `1.5`, `1,234.5`.
    Only(Mark),
    /// A different number under each mark: `1.234`. The field is the mark that the cell contains.
    Ambiguous(Mark),
    /// A number with something attached: `$5`, `12 kg`, `(3)`.
    Decorated,
    Word,
}

impl Spelling {
    pub const ALL: [Self; 7] = [
        Self::Word,
        Self::Decorated,
        Self::Plain,
        Self::Only(Mark::Point),
        Self::Only(Mark::Comma),
        Self::Ambiguous(Mark::Point),
        Self::Ambiguous(Mark::Comma),
    ];

    pub fn is_word(self) -> bool {
        matches!(self, Self::Word | Self::Decorated)
    }
}

pub(super) fn is_missing(cell: &str, also: &[String]) -> bool {
    cell.is_empty() || MISSING.contains(&cell) || also.iter().any(|word| word == cell)
}

pub(super) fn spelling(cell: &str) -> Spelling {
    if cell.bytes().all(|byte| byte.is_ascii_digit()) {
        return Spelling::Plain;
    }
    match (number(cell, Mark::Point), number(cell, Mark::Comma)) {
        (Some(point), Some(comma)) if point == comma => Spelling::Plain,
        (Some(_), Some(_)) if cell.contains([',', '，']) => Spelling::Ambiguous(Mark::Comma),
        (Some(_), Some(_)) => Spelling::Ambiguous(Mark::Point),
        (Some(_), None) => Spelling::Only(Mark::Point),
        (None, Some(_)) => Spelling::Only(Mark::Comma),
        (None, None) if is_decorated(cell) => Spelling::Decorated,
        (None, None) => Spelling::Word,
    }
}

pub(super) fn is_word(cell: &str) -> bool {
    spelling(cell).is_word()
}

/// The nearest `f64`, which may be infinite. Digits may be grouped in threes.
pub(super) fn number(cell: &str, mark: Mark) -> Option<f64> {
    let parse = |text: &str| text.parse().ok().filter(|value: &f64| !value.is_nan());
    if (mark == Mark::Point || !cell.contains('.'))
        && let Some(value) = parse(cell)
    {
        return Some(value);
    }
    if cell.starts_with(|c: char| c.is_alphabetic()) {
        return None;
    }
    let cell = ascii_forms(cell);
    let (decimal, grouping) = match mark {
        Mark::Point => ('.', ','),
        Mark::Comma => (',', '.'),
    };
    let (whole, fraction) = cell.split_once(decimal).map_or((&*cell, None), |(w, f)| (w, Some(f)));
    let mut plain = match whole.chars().find(|c| [grouping, ' ', '\''].contains(c)) {
        Some(separator) => ungroup(whole, separator)?,
        None => whole.to_owned(),
    };
    if let Some(fraction) = fraction {
        plain.extend([".", fraction]);
    }
    parse(&plain)
}

/// Replaces the characters that word processors put in numbers with their ASCII equivalents.
fn ascii_forms(cell: &str) -> Cow<'_, str> {
    let twin = |c| match c {
        '−' | '–' => '-',
        '’' => '\'',
        '\u{a0}' | '\u{2009}' | '\u{202f}' => ' ',
        // The full-width block repeats ASCII in order.
        '！'..='～' => char::from((u32::from(c) - u32::from('！')) as u8 + b'!'),
        _ => c,
    };
    if cell.is_ascii() { cell.into() } else { cell.chars().map(twin).collect() }
}

fn ungroup(whole: &str, separator: char) -> Option<String> {
    let digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let mut groups = whole.strip_prefix(['-', '+']).unwrap_or(whole).split(separator);
    let first = groups.next()?;
    let leads = (1..=3).contains(&first.len()) && digits(first) && !first.starts_with('0');
    (leads && groups.all(|group| group.len() == 3 && digits(group)))
        .then(|| whole.replace(separator, ""))
}

/// Whether this is an amount, as opposed to a code such as `9E` or a date.
fn is_decorated(cell: &str) -> bool {
    const SYMBOLS: [char; 14] =
        ['$', '€', '£', '¥', '₹', '%', '°', '(', ')', '-', '\'', '*', ' ', '\u{a0}'];
    let unitless = cell.trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    let has_unit = cell[unitless.len()..].chars().count() <= 4
        && (unitless.ends_with(SYMBOLS) || unitless.contains(['.', ',']));
    let bare = if has_unit { unitless } else { cell }.trim_matches(SYMBOLS);
    bare.len() < cell.len()
        && bare.starts_with(|c: char| c.is_ascii_digit())
        && [Mark::Point, Mark::Comma].iter().any(|&mark| number(bare, mark).is_some())
}

/// The cell in Unicode's composed form, so that texts which look the same are equal. This matters because
/// macOS stores accents as separate characters.
pub(super) fn composed(cell: &str) -> Cow<'_, str> {
    if cell.is_ascii() || is_nfc(cell) { cell.into() } else { cell.nfc().collect() }
}

/// The form in which words are compared loosely. It ignores case, character width and a final period, and
/// takes an underscore as a space.
pub(super) fn folded(text: &str) -> String {
    let letters = text.trim_end_matches('.').nfkc().flat_map(char::to_lowercase);
    letters.map(|c| if c == '_' { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::Mark::{Comma, Point};
    use super::*;

    #[test]
    fn numbers_are_read_as_people_write_them() {
        for (cell, mark, value) in [
            ("-1.5e3", Point, -1500.0),
            ("1,234,567.5", Point, 1_234_567.5),
            ("1.234,5", Comma, 1234.5),
            ("1.234", Comma, 1234.0),
            ("1\u{202f}234,5", Comma, 1234.5),
            ("1’234.5", Point, 1234.5),
            ("−2,5E-1", Comma, -0.25),
            ("１２．５", Point, 12.5),
        ] {
            assert_eq!(number(cell, mark), Some(value), "{cell}");
        }
    }

    #[test]
    fn a_cell_shows_what_it_can_about_the_decimal_mark() {
        let cases: [(Spelling, &[&str]); 7] = [
            (Spelling::Plain, &["12", "-3", "1e5", "1 200", "inf"]),
            (Spelling::Only(Point), &["1.5", "0.123", "1234.567", "1,234,567", "1,234.5"]),
            (Spelling::Only(Comma), &["1,5", "0,123", "1.234.567", "12,3456"]),
            (Spelling::Ambiguous(Point), &["1.234", "-12.000"]),
            (Spelling::Ambiguous(Comma), &["1,234"]),
            (Spelling::Decorated, &["$5", "5 €", "12%", "(3.5)", "7-", "12 kg", "1.5mm", "20 °C"]),
            (Spelling::Word, &["9E", "1st", "2013-01-01", "10:30", "1.2.3", "1,2,3", "Nan", "-"]),
        ];
        for (expected, cells) in cases {
            for cell in cells {
                assert_eq!(spelling(cell), expected, "{cell}");
            }
        }
    }
}
