//! The two forms of the result: JSON for programs, and a table for people.

use std::io::{self, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::profile::{HISTOGRAM_BARS, Profile, Spread, Values};

const JSON_FORMAT: u32 = 1;
const CATEGORIES_NAMED: usize = 3;
/// The significant digits of a deviation in the table, and in JSON. Further digits would depend on how the
/// rows were divided among the ranks.
const TABLE_DIGITS: i32 = 3;
const JSON_DIGITS: i32 = 10;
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
    count: u64,
    missing: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    mean: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deviation: Option<f64>,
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
    let columns = profiles.iter().map(|profile| {
        let Profile { name, count, missing, values, .. } = profile;
        let [mean, deviation] = moments(profile, JSON_DIGITS);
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
        JsonColumn { name, count: *count, missing: *missing, mean, deviation, values }
    });
    let table = JsonTable { format: JSON_FORMAT, rows, columns: columns.collect() };
    serde_json::to_writer(&mut *out, &table)?;
    writeln!(out)
}

pub fn write_table(out: &mut impl Write, rows: u64, profiles: &[Profile]) -> io::Result<()> {
    let header =
        ["column", "kind", "count", "missing", "mean", "deviation", "bins", "histogram", "values"];
    let lines = [header.map(str::to_owned)].into_iter().chain(profiles.iter().map(cells));
    let lines = Vec::from_iter(lines);
    let width = |cell: usize| lines.iter().map(|line| line[cell].width()).max().unwrap_or(0);
    let [names, kinds, widths @ ..] = [0, 1, 2, 3, 4, 5, 6].map(width);

    writeln!(out, "rows: {rows}\n")?;
    for [name, kind, numbers @ .., bars, values] in &lines {
        // Padding by `width$` would count characters, and some take two cells of a terminal.
        write!(out, "{name}{}  {kind:kinds$}  ", " ".repeat(names - name.width()))?;
        for (number, width) in numbers.iter().zip(widths) {
            write!(out, "{number:>width$}  ")?;
        }
        writeln!(out, "{bars:HISTOGRAM_BARS$}  {values}")?;
    }
    Ok(())
}

fn cells(profile: &Profile) -> [String; 9] {
    let Profile { name, count, missing, deviation, values, .. } = profile;
    let (kind, bins, (bars, values)) = match values {
        Values::Numeric { cuts, spread, .. } => {
            let draw = |spread| draw_numbers(spread, *deviation == Some(0.0));
            ("numeric", cuts.len(), spread.as_ref().map(draw).unwrap_or_default())
        }
        Values::Categorical { categories, weights } => {
            ("categorical", categories.len(), draw_categories(categories, weights))
        }
    };
    let values = if values.is_empty() { "none".to_owned() } else { values };
    let [mean, deviation] =
        moments(profile, TABLE_DIGITS).map(|it| it.map(short).unwrap_or_default());
    let (count, missing, bins) = (count.to_string(), missing.to_string(), bins.to_string());
    [shown(name), kind.to_owned(), count, missing, mean, deviation, bins, bars, values]
}

/// The mean and the deviation, both rounded at the decimal place that leaves the deviation `digits` digits.
fn moments(&Profile { mean, deviation, .. }: &Profile, digits: i32) -> [Option<f64>; 2] {
    let Some(deviation) = deviation.filter(|&it| it > 0.0) else { return [mean, deviation] };
    let place = |number: f64| number.abs().log10().floor();
    let round = |number: f64| match f64::from(digits - 1) + place(number) - place(deviation) {
        ..0.0 => Some(0.0),
        decimals => format!("{number:.*e}", decimals.min(16.0) as usize).parse().ok(),
    };
    [mean.and_then(round), round(deviation)]
}

/// Only the debug form switches to an exponent for very large and very small numbers.
fn short(number: f64) -> String {
    format!("{number:?}").trim_end_matches(".0").to_owned()
}

fn draw_numbers(spread: &Spread, is_constant: bool) -> (String, String) {
    let [smallest, median, largest] = [spread.smallest, spread.median, spread.largest].map(short);
    if smallest == largest {
        // In a federated group, the range leaves out some rows at each end.
        let how = if is_constant { "always" } else { "around" };
        return (bars(&[1.0]), format!("{how} {smallest}"));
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
