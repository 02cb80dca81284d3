//! What federated parties tell each other while they open a table: the names of the columns, and masked
//! sums of counts. Cells, notes, and the names and sizes of files stay with their party.

use super::MAX_COLUMNS;
use super::cell::Spelling;
use super::fault::Problem;
use super::layout::{Format, Layout};
use super::selection::Selection;
use super::survey::{Sighting, Survey, Tally};
use crate::Result;
use crate::sketch::{Categories, Pool};

/// A layout without what the other parties need not know. Parties that share files compare their sizes.
pub(super) fn public_layout(layout: &Layout, name: String, is_shared: bool) -> Layout {
    let mut format = layout.format.clone();
    if let Format::Delimited { first_line, .. } = &mut format {
        *first_line = 0;
    }
    let bytes = if is_shared { layout.bytes } else { 0 };
    Layout { name, bytes, lines_above: 0, format, is_header_guessed: false, notes: Vec::new() }
}

/// A checksum of the column names. It is long enough to tell two rows apart, and too short to identify
/// a row.
pub(super) fn header_checksum(layout: &Layout) -> u16 {
    let names = match &layout.format {
        Format::Delimited { names, .. } => names.join("\n"),
        Format::Libsvm => String::new(),
    };
    crc32fast::hash(names.as_bytes()) as u16
}

/// Fails if one of this party's headers may be a row of data, which must not be sent as column names. A
/// guess is confirmed if it has the checksum of one of the `others`' headers.
pub(super) fn check_headers(own: &[Layout], others: &[u16]) -> Result<(), Problem> {
    let is_confirmed = |layout| others.contains(&header_checksum(layout));
    match own.iter().find(|layout| layout.is_header_guessed && !is_confirmed(layout)) {
        Some(Layout { name, .. }) => Err(format!(
            "{name}: the first row may be data, which must not be sent as the names of the \
             columns; all parties must pass --header yes or --header no"
        )),
        None => Ok(()),
    }
}

/// Turns this party's survey into the survey of the pool. It lists only the categories that have enough
/// rows, and shows another party's cell only as a sighting without a place or a text.
pub(super) async fn pool_survey(
    pool: Pool<'_>,
    Survey(mut tallies): Survey,
    selection: &Selection,
) -> Result<Survey> {
    if selection.is_libsvm() {
        keep_common_indices(pool, &mut tallies).await?;
    }
    let counts = tallies.iter().flat_map(|tally| {
        let has = Spelling::ALL.map(|spelling| tally.first(|it| it == spelling).is_some().into());
        [tally.filled, tally.words, tally.is_varied().into()].into_iter().chain(has)
    });
    let counts = pool.sum(counts.collect()).await?;
    let categories =
        tallies.iter_mut().map(|it| Categories::new(std::mem::take(&mut it.categories)));
    let common = Categories::common(pool, &Vec::from_iter(categories)).await?;

    let counts = counts.as_chunks::<{ 3 + Spelling::ALL.len() }>().0;
    for ((tally, &[filled, words, varied, ref has @ ..]), common) in
        tallies.iter_mut().zip(counts).zip(common)
    {
        (tally.filled, tally.words, tally.is_varied_at_a_party) = (filled, words, varied > 0);
        tally.categories.extend(common);
        for ((spelling, &parties), line) in Spelling::ALL.into_iter().zip(has).zip(0..) {
            if parties > 0 {
                tally.firsts.push((spelling, Sighting::at_another_party(line)));
            }
        }
    }
    Ok(Survey(tallies))
}

/// In LIBSVM an index may stand for a category, and the largest index is a maximum. So an index with too
/// few rows counts as absent, and the table ends at the last index that has enough rows.
async fn keep_common_indices(pool: Pool<'_>, tallies: &mut Vec<Tally>) -> Result<()> {
    let filled = tallies.iter().enumerate().skip(1).filter(|(_, tally)| tally.filled > 0);
    let indices = Categories::new(filled.map(|(slot, tally)| (slot.to_string(), tally.filled)));
    let common = Categories::common(pool, &[indices]).await?.concat();
    let slots = common.iter().filter_map(|(slot, _)| slot.parse().ok());
    let mut own = std::mem::take(tallies);
    for slot in slots.filter(|&slot| slot <= MAX_COLUMNS).chain([0]) {
        tallies.resize_with(tallies.len().max(slot + 1), Tally::default);
        tallies[slot] = own.get_mut(slot).map(std::mem::take).unwrap_or_default();
    }
    Ok(())
}
