//! The spans and metrics of a fleet. Both go to collectors that belong to the whole process.

use allhands::actors::{AllReduce, GetState, Group, Leave};
use allhands::{Config, Op};
use futures::future::{try_join, try_join_all};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tracing::{Instrument, Level, info_span};

use crate::support::{Process, Program};

async fn sum_in_two_groups() {
    let join = |_| Group::join(Config::default().in_memory_world_size(2));
    let [first, second] = try_join_all((0..2).map(join)).await.unwrap().try_into().unwrap();
    let sum = || AllReduce::new("sum", vec![1u8; 100_000], Op::Sum);
    try_join(first.send(sum()), second.send(sum())).await.unwrap().0.unwrap();
    second.send(Leave).await.unwrap().unwrap();
    // A sum with a newcomer can run only in a later group.
    let third = join(2).await.unwrap();
    try_join(first.send(sum()), third.send(sum())).await.unwrap().0.unwrap();
    third.send(GetState).await.unwrap();
    first.send(AllReduce::new("bad", [1.0], Op::BitOr)).await.unwrap().unwrap_err();
    first.send(GetState).await.unwrap();
}

#[test]
fn spans_are_children_of_the_callers_and_metrics_outlast_a_regrouping() {
    let program = Program::new(|| {
        tracing_subscriber::fmt().with_ansi(false).with_max_level(Level::DEBUG).init();
        let recorder = DebuggingRecorder::new();
        let snapshotter = recorder.snapshotter();
        recorder.install().unwrap();
        futures::executor::block_on(sum_in_two_groups().instrument(info_span!("handler")));
        for (key, _, _, value) in snapshotter.snapshot().into_vec() {
            let labels = Vec::from_iter(key.key().labels().map(|it| it.value()));
            let value = match value {
                DebugValue::Counter(count) => count,
                DebugValue::Gauge(_) => continue,
                DebugValue::Histogram(samples) => samples.len() as u64,
            };
            println!("{} {labels:?} {value}.", key.key().name());
        }
        Ok(())
    });
    let mut process = Process::start(&mut program.command());
    for line in [
        r#"handler:allhands{kind="all_reduce" name="sum"}:call{rank=1 number=0"#,
        r#"allhands_calls_total ["all_reduce", "ok"] 4."#,
        r#"allhands_calls_total ["all_reduce", "error"] 1."#,
        r#"allhands_call_seconds ["all_reduce"] 5."#,
        // The departure and the admission may share one regrouping.
        r#"allhands_regroupings_total ["planned"]"#,
        r#"allhands_regrouping_seconds ["planned"]"#,
    ] {
        process.exits_with(0, line);
    }
    let (_, rest) = process.output.split_once("allhands_sent_bytes_total [] ").unwrap();
    let sent: u64 = rest.split_once('.').unwrap().0.parse().unwrap();
    assert!((400_000..410_000).contains(&sent), "{sent}");
}
