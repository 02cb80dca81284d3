//! The training example on a lossy wide-area network, through a partition and a crash.
//!
//! It all happens in virtual time, and the same way on every run:
//!
//! ```sh
//! cargo run --release --example faulty_links
//! ```

mod digits;

use std::cell::RefCell;
use std::time::Duration;

use allhands::sim::{Fault, Link, Network, Outcome, Sim};
use allhands::{Communicator, Op, Result};
use tokio::time::{Instant, sleep};

const STEPS: usize = 900;
const BATCH: usize = 48;
const LEARNING_RATE: f32 = 0.3;
/// Computing takes no virtual time, so the ranks sleep in its place.
const STEP_TIME: Duration = Duration::from_millis(50);

fn main() -> Result<()> {
    let (story, accuracies) = simulate()?;
    story.iter().for_each(|(time, line)| println!("{:6.1} s  {line}", time.as_secs_f32()));
    println!("held-out accuracy of each rank: {accuracies:.3?}");
    Ok(())
}

type Story = Vec<(Duration, String)>;

fn simulate() -> Result<(Story, Vec<f32>)> {
    let link = Link::new(Duration::from_millis(10), 100_000_000).loss(0.002);
    let seconds = Duration::from_secs;
    let sim = Sim::new(1, 4)
        .network(Network::new(link))
        // Shorter than the liveness timeout, so it is only a delay.
        .fault(Fault::partition([0]).at_call(150).lasting(seconds(6)))
        .fault(Fault::crash(2).at_call(400).lasting(seconds(20)));

    let (start, story) = (std::cell::OnceCell::new(), RefCell::new(Story::new()));
    let run = sim.run(async |comm| {
        let start = *start.get_or_init(Instant::now);
        train(comm, |line| story.borrow_mut().push((start.elapsed(), line))).await
    })?;
    let mut story = [story.into_inner(), run.faults].concat();
    story.sort_by_key(|&(time, _)| time);
    Ok((story, run.outcomes.iter().filter_map(Outcome::value).copied().collect()))
}

/// One rank's training, through however many groups it takes. Returns its accuracy.
async fn train(mut comm: Communicator, tell: impl Fn(String)) -> Result<f32> {
    let (images, held_out) = digits::load();
    let mut model = (0, digits::random_weights(0));
    loop {
        let tell = |line| (comm.rank() == 0).then(|| tell(line));
        let work = async {
            // Survivors may be a step apart, and a newcomer knows nothing.
            let furthest = |a: (usize, _), b: (usize, _)| if b.0 > a.0 { b } else { a };
            model = comm.all_reduce_value(model.clone(), furthest).await?;
            let (step, weights) = &mut model;
            tell(format!("{} ranks train on from step {step}", comm.world_size()));
            while *step < STEPS {
                if *step % 50 == 49 && comm.newcomers().await? > 0 {
                    tell("a newcomer is waiting, and is admitted".to_owned());
                    return comm.admit().await.map(Some);
                }
                descend(&comm, weights, &images, *step).await?;
                *step += 1;
                if *step % 100 == 0 {
                    tell(format!(
                        "step {step}: accuracy {:.3}",
                        digits::accuracy(weights, &held_out)
                    ));
                }
            }
            Ok(None)
        };
        comm = match work.await {
            Ok(None) => return comm.close().await.map(|()| digits::accuracy(&model.1, &held_out)),
            Ok(Some(larger)) => larger,
            Err(error) if error.is_recoverable() => {
                tell(error.to_string());
                comm.recover().await?
            }
            Err(error) => return Err(error),
        };
    }
}

async fn descend(
    comm: &Communicator,
    weights: &mut [f32],
    images: &[digits::Image],
    step: usize,
) -> Result<()> {
    let batch = fastrand::Rng::with_seed(step as u64).choose_multiple(images, BATCH);
    let mut gradient = vec![0.0; digits::WEIGHTS];
    for image in batch.iter().skip(comm.rank()).step_by(comm.world_size()) {
        digits::backpropagate(weights, image, &mut gradient);
    }
    sleep(STEP_TIME).await;
    let gradient = comm.all_reduce(gradient, Op::Sum).await?;
    let rate = LEARNING_RATE / BATCH as f32;
    weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= rate * slope);
    Ok(())
}

#[test]
fn all_four_ranks_end_with_one_good_model() {
    let (story, accuracies) = simulate().unwrap();
    let groups: Vec<&str> = story
        .iter()
        .filter(|(_, line)| line.contains("train on"))
        .map(|(_, line)| &line[..1])
        .collect();
    assert_eq!(groups, ["4", "3", "4"]);
    assert!(accuracies == [accuracies[0]; 4] && accuracies[0] >= 0.96, "{accuracies:?}");
}

#[test]
fn a_wrong_call_ends_the_training() {
    let run = Sim::new(1, 3).run(async |comm| match comm.rank() {
        2 => comm.all_reduce(vec![0.0f32; 1000], Op::Sum).await.map(|_| Ok(0.0)),
        _ => Ok(train(comm, drop).await),
    });
    let error = run.unwrap().outcomes[0].value().unwrap().clone().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (allhands::ErrorKind::Mismatch, &[2][..]));
}
