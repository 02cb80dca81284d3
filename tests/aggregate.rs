//! Sums and label-side work in each split.

use std::sync::atomic::{AtomicUsize, Ordering};

use allhands::aggregate::{self, Split, apply_with_labels, apply_with_labels_into};
use allhands::{Communicator, ErrorKind, Op};
use futures::executor::block_on;
use futures::future::join_all;

fn on_three_ranks(scenario: impl AsyncFn(&Communicator, usize)) {
    block_on(async {
        let group = Communicator::in_memory(3).await.unwrap();
        join_all(group.iter().map(|comm| scenario(comm, comm.rank()))).await;
    });
}

#[test]
fn a_row_split_reduces_across_ranks() {
    on_three_ranks(async |comm, rank| {
        let split = Split::Rows;
        assert_eq!(aggregate::max(comm, split, -(rank as i32)).await.unwrap(), 0);
        assert_eq!(aggregate::sum(comm, split, vec![rank, 1]).await.unwrap(), [3, 3]);
        assert_eq!(aggregate::ratio(comm, split, 2.0, rank as f64).await.unwrap(), 2.0);
    });
}

#[test]
fn a_column_split_stays_local() {
    on_three_ranks(async |comm, rank| {
        for split in [Split::Columns, Split::Vertical] {
            assert_eq!(aggregate::max(comm, split, rank).await.unwrap(), rank);
            assert_eq!(aggregate::sum(comm, split, [rank, 1]).await.unwrap(), [rank, 1]);
            let half = aggregate::ratio(comm, split, rank as f64, 2.0).await.unwrap();
            assert_eq!(half, rank as f64 / 2.0);
        }
    });
}

#[test]
fn a_ratio_without_a_positive_divisor_is_nan() {
    on_three_ranks(async |comm, rank| {
        let cancelling = rank as f64 - 1.0;
        for (split, divisor) in
            [(Split::Rows, cancelling), (Split::Rows, -1.0), (Split::Columns, 0.0)]
        {
            assert!(aggregate::ratio(comm, split, 1.0, divisor).await.unwrap().is_nan());
        }
    });
}

#[test]
fn in_vertical_federation_only_rank_0_works_and_all_get_its_result() {
    let runs = AtomicUsize::new(0);
    on_three_ranks(async |comm, rank| {
        let sized_by_labels = || {
            runs.fetch_add(1, Ordering::Relaxed);
            Ok::<_, String>(vec![7u8; rank + 5])
        };
        assert_eq!(
            apply_with_labels(comm, Split::Vertical, sized_by_labels).await.unwrap(),
            [7; 5]
        );

        let fill = |buffer: &mut [f32]| {
            runs.fetch_add(1, Ordering::Relaxed);
            buffer.fill(rank as f32 + 0.5);
            Ok::<_, String>(())
        };
        let filled = apply_with_labels_into(comm, Split::Vertical, vec![0.0; 4], fill).await;
        assert_eq!(filled.unwrap(), [0.5; 4]);
    });
    assert_eq!(runs.into_inner(), 2);
}

#[test]
fn rank_0s_error_or_panic_reaches_all_and_the_group_goes_on() {
    on_three_ranks(async |comm, _| {
        let refuse = || Err::<u8, _>("label 3 is\nnegative");
        let refused = apply_with_labels(comm, Split::Vertical, refuse).await.unwrap_err();
        assert_eq!(
            refused.to_string(),
            r"the work on rank 0's labels failed: label 3 is\nnegative"
        );

        let panic = |_: &mut [u8]| -> Result<(), String> { panic!("out of {}", "range") };
        let panicked = apply_with_labels_into(comm, Split::Vertical, [0], panic).await.unwrap_err();
        assert_eq!(panicked.to_string(), "the work on rank 0's labels panicked: out of range");

        for error in [refused, panicked] {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::InvalidInput, &[0][..]));
        }
        assert_eq!(comm.all_reduce([1], Op::Sum).await.unwrap(), [3]);
    });
}

#[test]
fn where_every_rank_has_labels_each_works_for_itself() {
    on_three_ranks(async |comm, rank| {
        for split in [Split::Rows, Split::Columns] {
            let work = |buffer: &mut [usize]| {
                buffer[0] = rank;
                if rank == 1 { Err("no labels") } else { Ok(()) }
            };
            match apply_with_labels_into(comm, split, [9], work).await {
                Ok(buffer) => assert!(buffer == [rank] && rank != 1),
                Err(error) => assert!(error.ranks() == [1] && rank == 1),
            }
        }
    });
}
