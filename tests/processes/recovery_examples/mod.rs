//! The recovery loops of the docs and the examples end with the error of a bug.
//!
//! The files beside this one are copies from the docs, and a test fails if they differ.

use allhands::blocking::Communicator;
use allhands::training::Progress;
use allhands::{ErrorKind, Op, Result};

use crate::launcher::train;

include!("failures.rs");

#[track_caller]
fn assert_is_in(page: &str, code: &str) {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    assert!(squeezed(page).contains(&squeezed(code)), "the docs no longer have:\n{code}");
}

/// Runs `example` on ranks 0 and 1, and `buggy` on rank 2.
#[track_caller]
fn assert_ends_with_mismatch(
    example: impl Fn(Communicator) -> Result<()> + Sync,
    buggy: impl Fn(Communicator) -> Result<()> + Sync,
) {
    let run = &|comm: Communicator| if comm.rank() == 2 { buggy(comm) } else { example(comm) };
    let errors: Vec<_> = std::thread::scope(|scope| {
        let group = Communicator::in_memory(3).unwrap().into_iter();
        let ranks: Vec<_> = group.map(|comm| scope.spawn(move || run(comm))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap().unwrap_err()).collect()
    });
    for error in errors {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[2][..]));
        assert!(error.to_string().contains("all_reduce(1000 x f32"), "{error}");
    }
}

#[test]
fn the_loop_in_the_page_on_failures() {
    assert_is_in(include_str!("../../../docs/failures.md"), include_str!("failures.rs"));
    assert_ends_with_mismatch(count_to_100, |comm| {
        comm.all_reduce_value(0, u64::max)?;
        comm.newcomers()?;
        comm.all_reduce(&mut [1.0f32; 1000], Op::Sum)
    });
}

#[test]
fn the_training_example() {
    let example = |comm| {
        let bug = |_: &train::Model, &Progress { comm, .. }: &Progress| {
            // Not after a recovery, so that a loop that recovers from every error would end well.
            let is_odd = comm.rank() == 2 && comm.origins().is_empty();
            comm.all_reduce(&mut vec![1.0f32; if is_odd { 1000 } else { 1024 }], Op::Sum)
        };
        train::train(comm, bug).map(drop)
    };
    assert_ends_with_mismatch(example, example);
}

#[cfg(feature = "sim")]
#[test]
fn the_loop_in_the_page_on_simulation() {
    assert_is_in(include_str!("../../../docs/simulation.md"), include_str!("simulation.rs"));
    let example =
        async |mut comm: allhands::Communicator| -> Result<i32> { include!("simulation.rs") };
    let run = allhands::sim::Sim::new(7, 3).run(async |comm| match comm.rank() {
        2 => Ok(comm.all_reduce([1, 1], Op::Sum).await.map(|[count, _]| count)),
        _ => Ok(example(comm).await),
    });
    for outcome in run.unwrap().outcomes {
        let error = outcome.value().unwrap().clone().unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[2][..]));
    }
}
