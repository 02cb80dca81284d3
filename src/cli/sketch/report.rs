//! The two forms of the result: JSON for programs, and a table for people.

use std::io::{self, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::profile::{HISTOGRAM_BARS, Profile, Spread, Values};

const JSON_FORMAT: u32 = 1;
const CATEGORIES_NAMED: usize = 3;
const NAME_CHARS: usize = 32;

#[derive(Serialize)]
struct JsonTable<'a> {
    format: u32,
    rows: u64,
    columns: Vec<JsonColumn<'a>>,
}

#[derive(Serialize)]
struct JsonColumn<'a> {
    name: &'a str,
    missing: u64,
    #[serde(flatten)]
    values: JsonValues<'a>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum JsonValues<'a> {
    Numeric {
        min: f32,
        cuts: Vec<f32>,
    },
    #[serde(rename = "numeric")]
    Wide {
        wide: bool,
        min: f64,
        cuts: &'a [f64],
    },
    Categorical {
        categories: &'a [String],
    },
}

pub fn write_json(out: &mut impl Write, rows: u64, profiles: &[Profile]) -> io::Result<()> {
    let columns = profiles.iter().map(|Profile { name, missing, values }| {
        let values = match values {
            Values::Numeric { is_wide: true, min_value, cuts, .. } => {
                JsonValues::Wide { wide: true, min: *min_value, cuts }
            }
            Values::Numeric { min_value, cuts, .. } => {
                let cuts = cuts.iter().map(|&cut| cut as f32).collect();
                JsonValues::Numeric { min: *min_value as f32, cuts }
            }
            Values::Categorical { categories, .. } => JsonValues::Categorical { categories },
        };
        JsonColumn { name, missing: *missing, values }
    });
    let table = JsonTable { format: JSON_FORMAT, rows, columns: columns.collect() };
    serde_json::to_writer(&mut *out, &table)?;
    writeln!(out)
}

pub fn write_table(out: &mut impl Write, rows: u64, profiles: &[Profile]) -> io::Result<()> {
    let header = ["column", "kind", "missing", "bins", "histogram", "values"].map(str::to_owned);
    let lines: Vec<[String; 6]> = [header].into_iter().chain(profiles.iter().map(cells)).collect();
    let width = |cell: usize| lines.iter().map(|line| line[cell].width()).max().unwrap_or(0);
    let [names, kinds, missings, most_bins] = [0, 1, 2, 3].map(width);

    writeln!(out, "rows: {rows}\n")?;
    for [name, kind, missing, bins, bars, values] in &lines {
        // Padding by `width$` would count characters, and some take two cells of a terminal.
        write!(out, "{name}{}  {kind:kinds$}  ", " ".repeat(names - name.width()))?;
        writeln!(
            out,
            "{missing:>missings$}  {bins:>most_bins$}  {bars:HISTOGRAM_BARS$}  {values}"
        )?;
    }
    Ok(())
}

fn cells(Profile { name, missing, values }: &Profile) -> [String; 6] {
    let (kind, bins, (bars, values)) = match values {
        Values::Numeric { cuts, spread, .. } => {
            ("numeric", cuts.len(), spread.as_ref().map(draw_numbers).unwrap_or_default())
        }
        Values::Categorical { categories, weights } => {
            ("categorical", categories.len(), draw_categories(categories, weights))
        }
    };
    let values = if values.is_empty() { "none".to_owned() } else { values };
    [shown(name), kind.to_owned(), missing.to_string(), bins.to_string(), bars, values]
}

fn draw_numbers(spread: &Spread) -> (String, String) {
    // Only the debug form switches to an exponent for very large and very small numbers.
    let short = |number: f64| format!("{number:?}").trim_end_matches(".0").to_owned();
    let [smallest, median, largest] = [spread.smallest, spread.median, spread.largest].map(short);
    if smallest == largest {
        return (bars(&[1.0]), format!("always {smallest}"));
    }
    (bars(&spread.histogram), format!("{smallest} to {largest}, median {median}"))
}

/// Draws the bars and names the categories, with the heaviest categories first.
fn draw_categories(categories: &[String], weights: &[f64]) -> (String, String) {
    let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let mut ranked: Vec<(&String, f64)> = categories.iter().zip(weights.iter().copied()).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let heights: Vec<f64> = ranked.iter().take(HISTOGRAM_BARS).map(|&(_, weight)| weight).collect();
    let share = |&(name, weight): &(&String, f64)| match 100.0 * weight / total {
        ..1.0 if weight > 0.0 => format!("{} <1%", shown(name)),
        percent => format!("{} {percent:.0}%", shown(name)),
    };
    let mut named: Vec<String> = ranked.iter().take(CATEGORIES_NAMED).map(share).collect();
    named.extend((ranked.len() > CATEGORIES_NAMED).then(|| "…".to_owned()));
    (bars(&heights), named.join(", "))
}

/// Heights are rounded up, so that a thin tail still shows.
fn bars(heights: &[f64]) -> String {
    const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let tallest = heights.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    heights.iter().map(|height| BARS[(height / tallest * 8.0).ceil() as usize]).collect()
}

/// Shortens text from the file, and escapes it so that it cannot control a terminal.
fn shown(text: &str) -> String {
    let kept: String = text.chars().take(NAME_CHARS).collect();
    let escaped = kept.escape_debug().to_string();
    let plain = escaped.replace("\\'", "'").replace("\\\"", "\"");
    if kept.len() < text.len() { plain + "…" } else { plain }
}
