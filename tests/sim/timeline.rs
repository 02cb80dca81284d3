//! The timeline of a traced run, as the data in its page.

use std::io;
use std::process::Command;
use std::time::Duration;

use actix::Message;
use allhands::actors::{AllReduce, Ask, GetState, Group, Leave};
use allhands::sim::{Explore, Fault, Finding, Process, Run, Sim};
use allhands::{Communicator, Op, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;

const SECOND: Duration = Duration::from_secs(1);

fn page_of<T>(run: &Run<T>) -> String {
    let mut page = Vec::new();
    run.write_timeline(&mut page).unwrap();
    String::from_utf8(page).unwrap()
}

/// Cuts the data out as a browser does, at the first end tag.
fn data_in(page: &str) -> Value {
    let (_, rest) = page.split_once(r#"id="data">"#).unwrap();
    serde_json::from_str(rest.split_once("</script").unwrap().0).unwrap()
}

fn entries<'a>(data: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    data[key].as_array().unwrap().iter()
}

fn story(data: &Value) -> Vec<&str> {
    entries(data, "story").map(|event| event["text"].as_str().unwrap()).collect()
}

/// The kind, name, source and outcome of each call in a lane.
fn calls<'a>(data: &'a Value, lane: &str) -> Vec<[&'a str; 4]> {
    let lane = entries(data, "lanes").position(|name| name == lane).unwrap();
    let text = |index: &Value| data["texts"][index.as_u64().unwrap() as usize].as_str().unwrap();
    let own = entries(data, "calls").filter(|call| call[0] == lane);
    own.map(|call| [0, 1, 2, 3].map(|part| text(&call[3][part]))).collect()
}

/// Sums once a second, until a group of three has summed twice.
async fn sum_until_whole(mut comm: Communicator) -> Result<()> {
    let mut whole_sums = 0;
    while whole_sums < 2 {
        sleep(SECOND).await;
        match comm.all_reduce([1u32], Op::Sum).await {
            Ok([3]) => whole_sums += 1,
            Ok(_) => comm = comm.admit().await?,
            Err(_) => (comm, whole_sums) = (comm.recover().await?, 0),
        }
    }
    comm.close().await
}

fn crash_and_restart() -> Sim {
    Sim::new(1, 3).fault(Fault::crash(1).at_call(1).lasting(SECOND / 2))
}

#[test]
fn a_crash_and_a_restart_are_shown_with_their_calls_and_groups() {
    let run = crash_and_restart().traced(true).run(sum_until_whole).unwrap();
    let data = data_in(&page_of(&run));
    let [fault] = &Vec::from_iter(entries(&data, "faults"))[..] else { panic!("{data}") };
    let start = run.faults[0].0.as_nanos() as u64;
    assert_eq!(data["lanes"], json!(["the coordinator", "rank 0", "rank 1", "rank 2"]));
    assert_eq!([&fault["lanes"], &fault["kind"]], [&json!([2]), &json!("down")]);
    assert_eq!([&fault["start"], &fault["end"]], [start, start + 500_000_000]);

    let told = story(&data);
    let expected = [
        "group 1 forms with ranks 0, 1, 2",
        "rank 1 is down for 500ms",
        "2 calls fail on ranks 0, 2, first all_reduce(1 x u32, Sum) on rank ",
        "group 2 forms with ranks 0, 2",
        "rank 1 starts",
        "group 3 forms with ranks 0, 1, 2",
        "ranks 0, 1, 2 finish",
    ];
    let is_told = told.iter().zip(expected).all(|(text, start)| text.starts_with(start));
    assert!(is_told && told.len() == expected.len(), "{told:#?}");

    let [kind, _, source, outcome] = calls(&data, "rank 0")[2];
    assert!(kind == "error" && source.starts_with(file!()) && outcome.starts_with("RankLost"));
    assert_eq!(calls(&data, "rank 1")[2][0], "unfinished");

    // The crash ends rank 1's membership, and the process comes back as the group's last rank.
    let own = Vec::from_iter(entries(&data, "memberships").filter(|it| it["lane"] == 2));
    assert_eq!(Vec::from_iter(own.iter().map(|it| [&it["group"], &it["rank"]])), [[1, 1], [3, 2]]);
    assert_eq!(own[0]["end"], start);
}

#[test]
fn tracing_does_not_change_a_run_and_only_a_traced_run_has_a_page() {
    let [plain, traced] =
        [false, true].map(|it| crash_and_restart().traced(it).run(sum_until_whole).unwrap());
    assert_eq!(plain.digest, traced.digest);
    let error = plain.write_timeline(io::sink()).unwrap_err();
    assert!(error.to_string().contains("Sim::traced"), "{error}");
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
struct Ping;

/// Asks for an actor that nobody has registered, and then sums at each of the first three seconds.
async fn serve(process: Process) -> Result<()> {
    let group = Group::join(process.config()).await?;
    let own = group.send(GetState).await.unwrap().id;
    group.send(Ask::new(own, "nobody", Ping).timeout(SECOND / 10)).await.unwrap().unwrap_err();
    for tick in (1..=3).map(|tick| tick * SECOND) {
        if let Some(pause) = tick.checked_sub(process.elapsed()) {
            sleep(pause).await;
            let _ = group.send(AllReduce::new("hits", vec![1u64], Op::Sum)).await.unwrap();
        }
    }
    group.send(Leave).await.unwrap()
}

#[test]
fn a_service_shows_its_joins_its_named_calls_and_its_groups() {
    // Rank 1 crashes just after it has begun its second sum.
    let crash = Fault::crash(1).after(2 * SECOND + Duration::from_micros(10)).lasting(SECOND / 2);
    let sim = Sim::new(1, 3).fault(crash);
    let run = sim.clone().traced(true).run_main(serve).unwrap();
    assert_eq!(run.digest, sim.run_main(serve).unwrap().digest);
    let data = data_in(&page_of(&run));
    let shown = |lane| Vec::from_iter(calls(&data, lane).iter().map(|it| (it[1], it[0])));
    let (join, ask) = (("join", "call"), (r#"ask "nobody""#, "error"));
    let [sum, cut_short] = ["call", "unfinished"].map(|kind| (r#"all_reduce "hits""#, kind));
    assert_eq!(shown("rank 1")[..7], [join, ask, sum, cut_short, join, ask, sum]);
    assert!(shown("rank 0").contains(&("recover", "call")));
    let told = story(&data);
    for text in
        ["group 2 forms with ranks 0, 2", "rank 1 starts", "group 3 forms with ranks 0, 1, 2"]
    {
        assert!(told.contains(&text), "{told:#?}");
    }
}

#[test]
fn a_deadlock_becomes_the_note() {
    let sim = Sim::new(1, 2).traced(true).time_limit(5 * SECOND);
    let run = sim.run(async |comm| comm.receive_value::<u8>(None, None).await).unwrap();
    let data = data_in(&page_of(&run));
    assert_eq!(data["note"].as_str(), run.deadlock.as_deref());
    assert_eq!(story(&data).last(), Some(&"ranks 0, 1 are stuck"));
}

#[test]
fn texts_cannot_become_markup() {
    const TEXT: &str = "</script><!--<script></title><img src=x onerror=alert(1)>&amp;";
    let program = async |comm: Communicator| {
        if comm.rank() == 0 {
            comm.abort(TEXT);
        }
        comm.barrier().await
    };
    let mut run = Sim::new(1, 2).traced(true).run(program).unwrap();
    run.label_timeline(TEXT, TEXT);
    let page = page_of(&run);
    let data = data_in(&page);
    assert_eq!([&data["title"], &data["note"]], [TEXT, TEXT]);
    assert!(calls(&data, "rank 1")[1][3].contains(TEXT));

    let harmless = page_of(&Sim::new(1, 1).traced(true).run(async |_| Ok(())).unwrap());
    assert_eq!(page.matches('<').count(), harmless.matches('<').count());
    for parser in ["innerHTML", "outerHTML", "insertAdjacentHTML", "document.write"] {
        assert!(!page.contains(parser), "the script uses {parser}");
    }
}

#[test]
fn the_command_writes_a_page_for_a_name_that_ends_in_html() {
    let file = tempfile::Builder::new().suffix(".html").tempfile().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    command.args(["sim", "examples/scenarios/partition.toml", "--trace"]).arg(file.path());
    assert!(command.output().unwrap().status.success());
    let data = data_in(&std::fs::read_to_string(&file).unwrap());
    assert_eq!(data["title"], "seed 0: 6 ranks, 10 steps, 1 planned fault");
    let fault = &data["faults"][0];
    assert_eq!([&fault["lanes"], &fault["kind"]], [&json!([5, 6]), &json!("cut off")]);
    assert_eq!(fault["end"], data["duration"]);
}

#[test]
fn a_panic_is_marked_on_the_lane_of_its_process() {
    let folder = tempfile::tempdir().unwrap();
    let search = Explore::new(0..1).ranks(2..=2).faults(0..=0).timeline_folder(folder.path());
    let main = async |process: Process| -> Result<()> {
        sleep(SECOND * (2 - process.rank() as u32)).await;
        panic!("no data")
    };
    let Err(Finding::Failure(failure)) = search.try_run(|sim| Ok(sim.run_main(main)?.outcomes))
    else {
        panic!("the search has missed the panic")
    };
    let data = data_in(&std::fs::read_to_string(failure.timeline.as_ref().unwrap()).unwrap());
    // Rank 0 was only cut short, so it is not shown as stuck.
    let [text] = story(&data)[..] else { panic!("{data}") };
    assert!(text.starts_with(concat!("rank 1 panics: no data (at ", file!())), "{text}");
    assert_eq!(data["story"][0]["start"], 1_000_000_000);
}
