//! Checks the real [`Voter`](super::Voter) and [`Election`](super::Election) in every order of events.
//!
//! The model covers only one group and its successors. That is enough, because it shows that at most one
//! successor has enough ranks to have a successor of its own.

mod model;
mod world;

use stateright::{Checker, HasDiscoveries, Model};

use super::Role;
use model::{
    Grain, HALF_GOES_ON, ONE_SUCCESSOR, RISING_EPOCHS, SECOND_TAKEOVER, Succession, TAKEOVER,
};
use world::Bug;

fn model(size: usize, replacements: usize, rounds: usize, grain: Grain) -> Succession {
    Succession { size, role: Role::Incumbent, replacements, rounds, grain, bug: None }
}

/// Explores every state. The `examples` show that the model is not safe merely because nothing happens.
fn check(model: Succession, examples: &[&'static str]) {
    let checker = model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{} states in {model:?}", checker.unique_state_count());
    for property in [ONE_SUCCESSOR, RISING_EPOCHS] {
        let events = checker.discovery(property).map(|path| path.into_actions().concat());
        assert_eq!(events, None, "it does not hold that {property}");
    }
    for example in [TAKEOVER, HALF_GOES_ON, SECOND_TAKEOVER] {
        assert_eq!(checker.discovery(example).is_some(), examples.contains(&example), "{example}");
    }
}

const ALL: &[&str] = &[TAKEOVER, HALF_GOES_ON, SECOND_TAKEOVER];

#[test]
fn no_group_of_two_or_three_ranks_has_two_successors() {
    check(model(2, 2, 3, Grain::Rounds), ALL);
    check(model(3, 2, 2, Grain::Rounds), ALL);
}

#[test]
fn no_group_of_four_or_five_ranks_has_two_successors() {
    check(model(4, 2, 2, Grain::Rounds), ALL);
    check(model(5, 2, 2, Grain::Rounds), ALL);
}

#[test]
fn no_order_of_single_events_gives_two_ranks_two_successors() {
    check(model(2, 1, 2, Grain::Events { recoveries: 1 }), &[TAKEOVER, HALF_GOES_ON]);
}

#[test]
fn any_ranks_may_go_on_with_a_sole_coordinator_and_none_without_it() {
    for size in 2..=5 {
        check(Succession { role: Role::Sole, ..model(size, 1, 2, Grain::Rounds) }, &[HALF_GOES_ON]);
    }
}

#[test]
fn the_checker_finds_each_bug_that_is_put_in() {
    for bug in [Bug::RefusalProvesDeath, Bug::RecoverForgetsVotes, Bug::DetachingIsNotAnnounced] {
        let model = Succession { bug: Some(bug), ..model(3, 1, 2, Grain::Rounds) };
        let is_found = HasDiscoveries::AnyOf([ONE_SUCCESSOR].into());
        let checker = model.checker().finish_when(is_found).spawn_dfs().join();
        assert!(checker.discovery(ONE_SUCCESSOR).is_some(), "{bug:?}");
    }
}

#[test]
#[ignore = "takes a minute"]
fn no_group_has_two_successors_after_more_rounds() {
    check(model(3, 2, 3, Grain::Rounds), ALL);
}
