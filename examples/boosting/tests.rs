use std::thread;

use super::*;

/// The outcome on `ranks` threads, after checking that all agree on it.
fn learn_on(ranks: usize, flags: &str) -> allhands::Result<Outcome> {
    learn_in(blocking::Communicator::in_memory(ranks)?, flags)
}

fn learn_in(group: Vec<blocking::Communicator>, flags: &str) -> allhands::Result<Outcome> {
    let args = &Args::parse_from(format!("boosting --rounds 10 {flags}").split_whitespace());
    let mut outcomes: Vec<_> = thread::scope(|scope| {
        let spawn = |comm| scope.spawn(move || learn(&comm, args));
        let threads: Vec<_> = group.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let first = outcomes.remove(0);
    assert!(outcomes.iter().all(|other| other.as_ref().ok() == first.as_ref().ok()));
    first
}

fn assert_every_split_learns(flags: &str, metric: &str, expected: std::ops::RangeInclusive<f64>) {
    let alone = learn_on(1, flags).unwrap();
    assert!(alone.metric == metric && expected.contains(&alone.held_out), "{alone:?}");
    // Ranks that split columns add the same numbers in the same order. Nine leave some without any.
    assert_eq!(learn_on(4, &format!("{flags} --split columns")).unwrap(), alone);
    assert_eq!(learn_on(9, &format!("{flags} --split vertical")).unwrap(), alone);
    let by_rows = learn_on(4, flags).unwrap();
    assert!(expected.contains(&by_rows.held_out), "{by_rows:?}");
}

#[test]
fn penguins_are_told_apart_by_species() {
    assert_every_split_learns("", "accuracy", 0.95..=1.0);
}

#[test]
fn a_label_with_two_classes_and_gaps() {
    assert_every_split_learns("--label sex", "AUC", 0.9..=1.0);
}

#[test]
fn a_numeric_label() {
    // Always guessing the mean is off by 800 grams.
    assert_every_split_learns("--label body_mass_g", "RMSE", 200.0..=400.0);
}

#[test]
fn a_gap_in_one_ranks_own_labels_costs_no_other_rank_a_row() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("0.csv"), "x,y\n1,NA\n").unwrap();
    std::fs::write(folder.path().join("1.csv"), "x,y\n1,7\n1,4\n").unwrap();
    let flags = format!("{}/{{rank}}.csv --own-files --label y", folder.path().display());
    // The 7 is held out, and the 4 is all there is to learn from.
    assert_eq!(learn_on(2, &flags).unwrap().held_out, 3.0);
}

#[test]
fn a_fault_in_the_labels_reaches_ranks_that_cannot_see_them() {
    let error = learn_on(3, "--above 1 --split vertical").unwrap_err();
    assert!(error.to_string().contains("--above needs a numeric label"), "{error}");
}

#[cfg(feature = "federated")]
#[test]
fn federated_parties_learn_as_well_from_private_bins() {
    use allhands::federated::{Hub, HubConfig};

    let hub = Hub::start(HubConfig::new(2)).unwrap();
    let config = Config::default().federated_server_address(hub.address().to_string());
    let config = config.federated_world_size(2);
    let join = |rank| blocking::Communicator::join(config.clone().federated_rank(rank)).unwrap();
    for (label, expected) in [("species", 0.95..=1.0), ("sex", 0.9..=1.0)] {
        let [by_rows, by_columns, vertical] = ["rows", "columns", "vertical"].map(|split| {
            learn_in(vec![join(0), join(1)], &format!("--label {label} --split {split}")).unwrap()
        });
        assert!(expected.contains(&by_rows.held_out), "{by_rows:?}");
        assert!(expected.contains(&by_columns.held_out), "{by_columns:?}");
        assert_eq!(by_columns, vertical);
        // The bins do not depend on the split, so neither do the trees.
        assert!(by_rows.gains.keys().eq(by_columns.gains.keys()));
        for (ours, theirs) in by_rows.gains.values().zip(by_columns.gains.values()) {
            assert!((ours - theirs).abs() <= 1e-6 * theirs, "{by_rows:?} {by_columns:?}");
        }
    }
}

#[test]
fn auc_counts_a_tie_as_half() {
    let cases = vec![(0.1, false), (0.5, true), (0.5, false), (0.9, true)];
    assert_eq!(objective::auc(cases), 3.5 / 4.0);
}
