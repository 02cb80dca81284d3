//! What a party asks of the hub about the group that it is to be in, and its checks of the answer.

use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, name_all};
use crate::protocol::grpc::membership::{Placement, Predecessor, Survivor};

/// The rank in the party's settings, and the number of all parties.
pub(super) fn seat(config: &Config) -> (usize, usize) {
    config.federated_rank.zip(config.federated_world_size).expect("the settings have been checked")
}

/// The group with which a job starts.
pub(super) fn of_all_parties(config: &Config) -> Placement {
    Placement { parties: (0..seat(config).1 as u32).collect(), ..Placement::default() }
}

/// The fewer parties a sum has, the more it shows of each. So the hub may not shrink a group at will.
pub(super) fn min_ranks(config: &Config) -> usize {
    config.min_ranks.unwrap_or(seat(config).1.div_ceil(2))
}

/// Returns this party's rank in a group that takes over from another. A party can be sure only of its own
/// entry. The other parties check theirs, and the key agreement shows that all were told the same.
pub(super) fn rank_in(
    group: &Placement,
    config: &Config,
    from: Option<&Predecessor>,
) -> Result<usize> {
    let (seat, world_size) = seat(config);
    let position = |parties: &[u32]| parties.iter().position(|&party| party as usize == seat);
    let ours = from.and_then(|it| {
        Some(Survivor { earlier_rank: position(&it.parties)? as u32, finished: it.finished })
    });
    let mut distinct = group.parties.clone();
    distinct.sort_unstable();
    distinct.dedup();
    let (size, least) = (group.parties.len(), min_ranks(config));
    // Otherwise the hub could choose which party is the root of a call, even in a job that starts afresh.
    let (survivors, newcomers) = group.parties.split_at(group.survivors.len().min(size));
    let is_in_order = group.survivors.is_sorted_by(|a, b| a.earlier_rank < b.earlier_rank)
        && newcomers.is_sorted()
        && from.is_none_or(|from| {
            let earlier =
                group.survivors.iter().map(|it| from.parties.get(it.earlier_rank as usize));
            earlier.eq(survivors.iter().map(Some))
        });
    let is_sound = is_in_order
        && distinct.len() == size
        && distinct.last().is_some_and(|&party| (party as usize) < world_size)
        && (1..=size).contains(&group.survivors.len());
    let problem = match position(&group.parties) {
        _ if size < least => format!("it has {size} ranks, and min_ranks is {least}"),
        Some(rank) if is_sound && group.survivors.get(rank) == ours.as_ref() => return Ok(rank),
        _ => "its list of members is wrong".to_owned(),
    };
    Err(Error::new(ErrorKind::Join, format!("the group that the hub offers is refused: {problem}")))
}

/// Adds to an error who its ranks are, if a new group has renumbered them.
pub(super) fn name_parties(error: Error, parties: &[u32]) -> Error {
    let named =
        Vec::from_iter(error.ranks().iter().filter_map(|&it| Some(*parties.get(it)? as usize)));
    if named.is_empty() || named == error.ranks() {
        return error;
    }
    let text = format!("{error} ({})", name_all("federated_rank", &named));
    Error::blaming(error.kind(), error.ranks().to_vec(), text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_party_refuses_a_group_that_is_too_small_or_tells_of_it_wrongly() {
        let config = Config::default().federated_world_size(5).federated_rank(3);
        let from = Predecessor { parties: vec![0, 1, 3, 4], finished: 9, ..Predecessor::default() };
        let rank = |parties: &[u32], survivors: &[(u32, u64)], from| {
            let survivor = |&(earlier_rank, finished)| Survivor { earlier_rank, finished };
            let group = Placement {
                parties: parties.to_vec(),
                survivors: survivors.iter().map(survivor).collect(),
                epoch: 1,
            };
            rank_in(&group, &config, from).ok()
        };
        let survivors = [(0, 8), (2, 9)];
        assert_eq!(rank(&[0, 3, 2], &survivors, Some(&from)), Some(1));
        assert_eq!(rank(&[0, 2, 3], &survivors, None), Some(2));
        for parties in [&[0, 3][..], &[0, 3, 0], &[0, 3, 5], &[0, 1, 2], &[3, 0, 2], &[0, 2, 3]] {
            assert_eq!(rank(parties, &survivors, Some(&from)), None, "{parties:?}");
        }
        assert_eq!(rank(&[0, 3, 2], &survivors, None), None);
        assert_eq!(rank(&[0, 1, 2, 3], &[], None), None);
        assert_eq!(rank(&[0, 3, 2], &[(0, 8)], None), None);
        assert_eq!(rank(&[1, 3, 2], &survivors, Some(&from)), None);
        assert_eq!(rank(&[3, 0, 2], &[(2, 9), (0, 8)], Some(&from)), None);
        assert_eq!(rank(&[0, 3, 2], &[(0, 8), (2, 8)], Some(&from)), None);
    }
}
