//! Sizes, rates and times, as people write them.
#![cfg_attr(not(all(feature = "cli", feature = "sim")), allow(dead_code))]

use std::time::Duration;

/// Parses a size in bytes, such as `8`, `64K` or `1.5 GiB`.
pub(crate) fn bytes(text: &str) -> Option<u64> {
    parse(text, 1024.0, &["", "b", "ib"])
}

/// Parses a rate in bits, such as `10Gbit`. `1GB` and `1G` could mean bytes or bits, so both are
/// refused.
pub(crate) fn bits(text: &str) -> Option<u64> {
    parse(text, 1000.0, &["bit", "bit/s"])
}

/// Parses a number, then an optional K, M or G for a power of `base`, and then one of `units`.
fn parse(text: &str, base: f64, units: &[&str]) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let (number, rest) = (text[..text.len() - rest.len()].parse::<f64>().ok()?, rest.trim());
    let mut prefixes = ['k', 'm', 'g'].into_iter().zip(1..);
    let prefixed = prefixes.find_map(|(prefix, power)| Some((rest.strip_prefix(prefix)?, power)));
    let (unit, power) = prefixed.unwrap_or((rest, 0));
    units.contains(&unit).then_some((number * base.powi(power)).round() as u64)
}

/// Parses a duration such as `500ms` or `1m 30s`. A bare number such as `0.5` is in seconds.
pub(crate) fn duration(text: &str) -> Option<Duration> {
    match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    }
}
