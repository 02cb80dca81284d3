//! The quantile sketch, through its public interface.

mod accuracy;
mod edge_cases;
mod frames;
mod layouts;
mod refusals;
mod repeated_values;
mod statistics;
mod stored_cuts;
mod stored_sketches;
mod wide_values;

use allhands::aggregate::Split;
use allhands::sketch::{Batch, ColumnKind, Cuts, Sketch};
use allhands::{Communicator, Config};
use futures::executor::block_on;
use futures::future::join_all;

/// What `scenario` returns on each rank of a group.
fn on_ranks<T>(ranks: usize, scenario: impl AsyncFn(&Communicator) -> T) -> Vec<T> {
    block_on(async {
        let group = Communicator::in_memory(ranks).await.unwrap();
        join_all(group.iter().map(|comm| scenario(comm))).await
    })
}

/// The cuts of the whole table, after checking that every rank has the same bits.
fn cuts_of(sketches: &[Sketch], split: Split) -> Cuts {
    let mut all = on_ranks(sketches.len(), async |comm| {
        let cuts = sketches[comm.rank()].cuts(comm, split).await.unwrap();
        if split == Split::Rows { cuts } else { cuts.gather(comm).await.unwrap() }
    });
    let bits = |cuts: &Cuts| -> Vec<u32> {
        cuts.values().iter().chain(cuts.min_values()).map(|value| value.to_bits()).collect()
    };
    assert!(all.iter().all(|cuts| *cuts == all[0] && bits(cuts) == bits(&all[0])));
    all.swap_remove(0)
}

fn cuts_alone(sketch: &Sketch) -> Cuts {
    block_on(async {
        let comm = Communicator::join(Config::default()).await.unwrap();
        sketch.cuts(&comm, Split::Rows).await.unwrap()
    })
}

fn sketch_of(kinds: &[ColumnKind], bins: usize, batch: Batch<'_>) -> Sketch {
    let mut sketch = Sketch::new(kinds.iter().copied(), bins);
    sketch.push(batch);
    sketch
}

fn one_column(values: &[f32], bins: usize) -> Sketch {
    sketch_of(&[ColumnKind::Numeric], bins, Batch::dense(values, 1))
}
