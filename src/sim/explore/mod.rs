//! Runs a user's test over many seeds with drawn faults, and shrinks the first failure.

mod compare;
mod draw;
mod finding;
mod logs;
mod recorder;
mod shrink;
mod source;
mod space;
mod story;
mod threads;
mod trial;

use std::fmt::Debug;
use std::io::{self, Write};
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;
use std::time::Duration;

pub use compare::Divergence;
pub use finding::{Failure, Finding, Summary};
use parking_lot::Mutex;
pub(super) use recorder::Recorder;
use shrink::Shrinker;
use space::Space;
pub use trial::{Checked, FailureKind};
use trial::{Runner, Symptom, Trial};

use super::{FaultKind, Sim};

/// This many seeds at the start of the range are all repeated, so that a short search repeats some too.
const FIRST_REPEATED: u64 = 8;

/// A search for faults under which a test fails.
///
/// A *test* is a function that takes a [`Sim`], runs a program in it and checks the results. The search
/// calls the test several times for each seed, on all cores, with more faults each time. The test
/// fails if it panics, if it returns an error, or if a run is stuck.
///
/// ```
/// use allhands::Op;
/// use allhands::sim::{Explore, FaultKind};
///
/// Explore::new(0..20).ranks(2..=4).kinds([FaultKind::Crash, FaultKind::Partition]).run(|sim| {
///     let run = sim.run(async |comm| comm.all_reduce([1], Op::Sum).await)?;
///     for [count] in run.outcomes.iter().filter_map(|outcome| outcome.value()) {
///         assert_eq!(*count, sim.world_size());
///     }
///     Ok(run.outcomes)
/// });
/// ```
///
/// The test may change the `Sim`'s settings and network. It must create all its state afresh in each call.
#[derive(Clone, Debug)]
#[must_use]
pub struct Explore {
    seeds: Range<u64>,
    space: Space,
    allows_stuck: bool,
    repeat_every: u64,
    shrink_runs: u64,
    timeline_folder: PathBuf,
}

impl Explore {
    /// A search over these seeds. What a seed draws does not depend on the other seeds.
    pub fn new(seeds: Range<u64>) -> Self {
        Self {
            seeds,
            space: Space::default(),
            allows_stuck: false,
            repeat_every: 16,
            shrink_runs: 1000,
            timeline_folder: std::env::temp_dir(),
        }
    }

    /// How many ranks a seed may draw. The default is `3..=5`. Shrinking stays within this range.
    pub fn ranks(mut self, ranks: RangeInclusive<usize>) -> Self {
        self.space.ranks = ranks;
        self
    }

    /// How many faults a seed may draw. The default is `1..=3`. A seed gains its faults one at a
    /// time, so the test must also pass with fewer faults, and with none.
    pub fn faults(mut self, faults: RangeInclusive<usize>) -> Self {
        self.space.faults = faults;
        self
    }

    /// The kinds of fault to draw. The default is all of them. A kind that is listed twice is drawn
    /// twice as often.
    pub fn kinds(mut self, kinds: impl IntoIterator<Item = FaultKind>) -> Self {
        self.space.kinds = kinds.into_iter().collect();
        self
    }

    /// The processes that faults may strike or cut off. The default is every rank and the
    /// [`COORDINATOR`](super::COORDINATOR). The far end of a faulty link may be any process.
    pub fn targets(mut self, targets: impl IntoIterator<Item = usize>) -> Self {
        self.space.targets = Some(targets.into_iter().collect());
        self
    }

    /// The virtual times at which faults may begin. The default is the whole run.
    pub fn window(mut self, window: Range<Duration>) -> Self {
        self.space.window = Some(window);
        self
    }

    /// How long a fault that ends may last. By default the durations lie on both sides of the liveness
    /// timeout, and reach three times that timeout plus the recovery timeout.
    pub fn lasting(mut self, lasting: RangeInclusive<Duration>) -> Self {
        self.space.lasting = Some(lasting);
        self
    }

    /// Lets some freezes, slow processes, stalls and partitions last for ever. By default every fault
    /// ends, except a [`FaultKind::Crash`].
    pub fn endless(mut self, is_endless: bool) -> Self {
        self.space.is_endless = is_endless;
        self
    }

    /// Lets a run with [stuck](super::Outcome::Stuck) ranks pass, if the test's own checks do.
    pub fn allow_stuck(self, allows_stuck: bool) -> Self {
        Self { allows_stuck, ..self }
    }

    /// Looks for nondeterminism in the first eight seeds, in each multiple of `count`, and in a failure.
    /// The default is 16. With 0, the only demand is that a failure happens again when it is repeated.
    pub fn repeat_every(self, count: u64) -> Self {
        Self { repeat_every: count, ..self }
    }

    /// About how many runs shrinking may make. The default is 1,000, and a long run counts as several.
    pub fn shrink_runs(self, shrink_runs: u64) -> Self {
        Self { shrink_runs, ..self }
    }

    /// The folder for a failure's timeline. The default is the system's temporary folder.
    pub fn timeline_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { timeline_folder: folder.into(), ..self }
    }

    /// Runs the search. When a seed is repeated, the `Debug` texts of the test's values must be the same.
    /// The values of [`Sim::run`] are compared only if the test returns them.
    ///
    /// # Panics
    ///
    /// With the report of the [`Finding`] that [`try_run`](Self::try_run) would return.
    #[track_caller]
    pub fn run<T: Debug>(&self, test: impl Fn(Sim) -> Checked<T> + Sync) -> Summary {
        match self.try_run(test) {
            Ok(summary) => summary,
            Err(finding) => panic!("{finding}"),
        }
    }

    /// As [`run`](Self::run), but returns what it finds.
    ///
    /// # Errors
    ///
    /// The finding of the lowest seed that has one, whatever the timing of the threads. It is also an
    /// error if a setting makes no sense, if no rank ever survived, or if faults were wanted and none ever
    /// struck.
    pub fn try_run<T: Debug, F>(&self, test: F) -> Result<Summary, Finding>
    where
        F: Fn(Sim) -> Checked<T> + Sync,
    {
        let untested = |why: &str| Err(Finding::Untested(why.to_owned()));
        if self.seeds.is_empty() {
            return untested("the range of seeds is empty");
        }
        self.space.check().map_err(Finding::Untested)?;
        let test = |sim, is_shown: bool| test(sim).map(|it| is_shown.then(|| format!("{it:?}")));
        let (runner, summary) = (Runner::new(&test, self.allows_stuck), Mutex::default());
        let found =
            threads::find_first(self.seeds.clone(), |it| self.try_seed(&runner, it, &summary));
        let summary = summary.into_inner();
        match found {
            Some((_, failed)) => {
                let failure = failed.and_then(|it| self.shrink(&runner, it, name_of::<F>()));
                Err(failure.map_or_else(Finding::Nondeterminism, Finding::Failure))
            }
            None if summary.runs == 0 => untested("the test never ran the `Sim` that it was given"),
            None if summary.runs_without_survivors == summary.runs => {
                untested("every rank failed in every run; `Run::outcomes` has their errors")
            }
            None if summary.faults.is_empty() && *self.space.faults.end() > 0 => untested(
                "no fault ever struck, because the runs end before the `window` or have none of the `targets`",
            ),
            None => Ok(summary),
        }
    }

    /// Calls the test once, on this thread, with its panics and its log as they are. A failure's
    /// report has the code for this call.
    ///
    /// # Panics
    ///
    /// If the test panics or returns an error, or if a run is stuck.
    #[track_caller]
    pub fn replay<T>(sim: Sim, test: impl FnOnce(Sim) -> Checked<T>) {
        let recorder = Recorder::new(false);
        if let Err(error) = test(Sim { recorder: recorder.clone(), ..sim }) {
            panic!("{error}");
        }
        if let Some(waits) = recorder.take().waits() {
            panic!("{waits}");
        }
    }

    /// Returns the trial that has failed, if the seed has one and it can be repeated.
    fn try_seed(
        &self,
        runner: &Runner,
        seed: u64,
        summary: &Mutex<Summary>,
    ) -> Option<Result<Trial, Box<Divergence>>> {
        let trials = draw::try_seed(&self.space, runner, seed);
        let (last, is_thorough) = (trials.last()?, self.repeat_every > 0);
        let is_repeated = is_thorough
            && (seed - self.seeds.start < FIRST_REPEATED || seed.is_multiple_of(self.repeat_every));
        summary.lock().add_seed(&trials, is_repeated);
        let again = (is_repeated || last.symptom.is_some())
            .then(|| compare::repeat(runner, last, is_thorough));
        // A difference that needs no fault is easier to understand without any.
        if let (Some(Err(_)), [first, _, ..]) = (&again, &trials[..])
            && let plain @ Err(_) = compare::repeat(runner, first, is_thorough)
        {
            return Some(plain);
        }
        again.filter(|again| again.is_err() || last.symptom.is_some())
    }

    fn shrink(
        &self,
        runner: &Runner,
        drawn: Trial,
        test: &str,
    ) -> Result<Box<Failure>, Box<Divergence>> {
        let sim = drawn.sim.clone();
        // Shrinking can take minutes. Unlike `eprintln!`, this gets past the test harness's capture.
        let _ = writeln!(io::stderr(), "Seed {} has failed, and is being shrunk.", sim.seed);
        let mut shrinker =
            Shrinker { space: &self.space, runner, best: drawn, budget: self.shrink_runs };
        let is_cut_short = !shrinker.shrink();
        // The calling thread may be inside a tokio runtime, where a simulation cannot run.
        let repeat = || compare::repeat(runner, &shrinker.best, self.repeat_every > 0);
        let shrunk = threads::on_new_threads(1, repeat).remove(0)?;
        let symptom = shrunk.symptom.clone().expect("a repetition fails like its original");
        let story = story::tell(&shrunk, &symptom);
        let timeline = story::write_timeline(&shrunk, &symptom, &self.timeline_folder, sim.seed);
        let Symptom { kind, message, place } = symptom;
        Ok(Box::new(Failure {
            seed: sim.seed,
            timeline,
            replay: source::replay(&shrunk.sim, test, self.allows_stuck),
            is_cut_short,
            drawn: sim,
            shrunk: shrunk.sim,
            kind,
            message,
            place,
            story,
        }))
    }
}

/// The name of a test that is a function. A closure has no name, so the reader must give it this one.
fn name_of<F>() -> &'static str {
    let name = std::any::type_name::<F>().rsplit("::").next();
    name.filter(|name| name.chars().all(|c| c.is_alphanumeric() || c == '_')).unwrap_or("test")
}
