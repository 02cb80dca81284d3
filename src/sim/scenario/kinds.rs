//! Chooses the kinds of step in a seed's scenario. Between them, the kinds cover every collective in the
//! library.

use fastrand::Rng;
use strum::VariantArray;

use super::step::Kind;
use crate::protocol::collective::Kind as Collective;

/// Draws any kind of step. All-reduce and broadcast, the usual collectives, come up most often.
pub(super) fn draw(rng: &mut Rng) -> Kind {
    let usual = [Collective::AllReduce, Collective::AllReduce, Collective::Broadcast];
    let kinds = match rng.u8(..6) {
        0 => &usual.map(step_for),
        _ => Kind::VARIANTS,
    };
    *rng.choice(kinds).expect("there is a choice")
}

/// The kind of step that makes this collective. A new collective does not compile until it has a step.
fn step_for(collective: Collective) -> Kind {
    match collective {
        Collective::AllReduce => Kind::AllReduce,
        Collective::Reduce => Kind::Reduce,
        Collective::ReduceScatter => Kind::ReduceScatter,
        Collective::Broadcast => Kind::Broadcast,
        Collective::AllGather => Kind::AllGather,
        Collective::AllGatherV => Kind::AllGatherV,
        Collective::Gather => Kind::Gather,
        Collective::GatherV => Kind::GatherV,
        Collective::Scatter => Kind::Scatter,
        Collective::ScatterV => Kind::ScatterV,
        Collective::AllToAll => Kind::AllToAll,
        Collective::AllToAllV => Kind::AllToAllV,
        Collective::Scan => Kind::Scan,
        Collective::ExclusiveScan => Kind::ExclusiveScan,
        Collective::Barrier => Kind::Barrier,
        Collective::BroadcastValue => Kind::BroadcastValue,
        Collective::AllGatherValue => Kind::AllGatherValue,
        Collective::GatherValue => Kind::GatherValue,
        Collective::ScatterValue => Kind::ScatterValue,
        Collective::AllReduceValue => Kind::AllReduceValue,
        Collective::Split => Kind::Split,
        Collective::Duplicate => Kind::CrossedCloses,
        Collective::Newcomers | Collective::Admit => Kind::Admit,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::step::{Numbers, Step};
    use super::*;
    use crate::sim::Sim;

    #[test]
    fn every_collective_is_made_by_a_step_that_is_drawn() {
        let rng = &mut Rng::with_seed(0);
        let drawn = Vec::from_iter((0..1000).map(|_| draw(rng)));
        for &collective in Collective::VARIANTS {
            let kind = step_for(collective);
            assert!(drawn.contains(&kind), "{kind:?} is never drawn");
            // The workload itself makes the calls of this step, since they replace its group.
            if kind == Kind::Admit {
                continue;
            }
            let step = Step { kind, len: 10, root: 1, compute: Duration::ZERO };
            let run = Sim::new(0, 4).run(async |comm| {
                let is_right = step.perform(&comm, Numbers(7)).await?;
                let calls = comm.stats().recent_calls;
                Ok(is_right && calls.iter().any(|call| call.signature.kind == collective))
            });
            let outcomes = run.unwrap().outcomes;
            assert!(outcomes.iter().all(|it| it.value() == Some(&true)), "{kind:?}: {outcomes:?}");
        }
    }
}
