//! `allhands run --min-ranks --restarts`

use std::cell::Cell;
use std::time::Instant;

use allhands::Config;
use allhands::blocking::Communicator;
use allhands::training::Progress;
use rustix::process::{Signal, getpid, kill_process};

use crate::launcher::train;
use crate::support::{Process, Program, allhands, check_sum, finish_in, join, note};

fn is_first_life_of(slot: &str) -> bool {
    let variable = |name| std::env::var(name).unwrap();
    variable("ALLHANDS_RANK") == slot && variable("ALLHANDS_RESTART_COUNT") == "0"
}

#[test]
fn training_survives_the_loss_of_any_rank_and_ends_as_one_process_does() {
    let program = Program::new(|| {
        let last_epoch = Cell::new(Instant::now());
        let after_epoch = |model: &train::Model, progress: &Progress| {
            let Progress { comm, epoch, .. } = *progress;
            let time = last_epoch.replace(Instant::now()).elapsed();
            if epoch == 6 && comm.rank() == 0 {
                println!("the sixth epoch took {time:.3?}");
            }
            if epoch == 5 && is_first_life_of(&std::env::var("VICTIM").unwrap()) {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            // The training is so short that it could end before the replacement is up.
            while epoch == 10 && comm.world_size() == 2 && comm.newcomers()? == 0 {}
            train::report(model, progress)
        };
        let model = train::train(join()?, after_epoch)?;
        println!("weights: {:?}", model.weights);
        assert!(model.accuracy >= 0.96, "{}", model.accuracy);
        Ok(())
    });
    let alone =
        train::train(Communicator::join(Config::default()).unwrap(), |_, _| Ok(())).unwrap();
    // There is no rank 3, so the last run is undisturbed.
    for victim in 0..=3 {
        let mut command = program.launcher("-n 3 --min-ranks 2 --restarts 1");
        let mut launcher = Process::start(command.env("VICTIM", victim.to_string()));
        println!("with victim {victim}, the sixth epoch took {}", launcher.after("epoch took "));
        launcher.exits_with(0, "all 3 ranks hold the same weights");
        let lines =
            Vec::from_iter(launcher.output.lines().filter_map(|it| it.split_once("weights: ")));
        assert_eq!(lines.len(), 3);
        for (_, weights) in lines {
            let weights: Vec<f32> = serde_json::from_str(weights).unwrap();
            assert_eq!(weights.len(), alone.weights.len());
            assert!(weights.iter().zip(&alone.weights).all(|(a, b)| (a - b).abs() < 1e-4));
        }
        // It has no rank if the others have recovered before its end is seen.
        let news = |name| format!("{name} was killed by signal 9 (SIGKILL); restart 1 of 1");
        let names = [format!("rank {victim}"), format!("[{victim}]")];
        let was_killed = names.map(news).iter().any(|it| launcher.output.contains(it));
        assert_eq!(was_killed, victim < 3, "{}", launcher.output);
    }
}

#[test]
fn a_frozen_rank_is_ended_and_the_group_shrinks_or_waits_for_another() {
    let program = Program::new(|| {
        let comm = join()?;
        if !comm.origins().is_empty() {
            return finish_in(comm);
        }
        if comm.rank() == 1 {
            kill_process(getpid(), Signal::STOP).unwrap();
        }
        note(std::iter::repeat(&comm).try_for_each(check_sum));
        finish_in(comm.recover()?)
    });
    for (options, ending) in
        [("--min-ranks 2", "[2] rank 1 of 2"), ("--restarts 1", "[1] rank 2 of 3")]
    {
        let mut command = program.launcher(&format!("-n 3 {options}"));
        Process::start(command.env("ALLHANDS_LIVENESS_TIMEOUT", "2s")).exits_with(0, ending);
    }
}

#[test]
fn the_launcher_gives_up_once_too_few_can_run() {
    let program = Program::new(|| {
        let mut comm = join()?;
        if std::env::var("ALLHANDS_RANK").unwrap() == "1" {
            std::process::exit(7);
        }
        loop {
            if check_sum(&comm).is_err() {
                comm = comm.recover()?;
            }
        }
    });
    let mut launcher = Process::start(&mut program.launcher("-n 2 --restarts 2"));
    launcher.after("restart 2 of 2");
    launcher.after("stopping rank 0, as the job needs 2 ranks (--min-ranks), and only 1 can run");
    launcher.exits_with(7, "rank 1 failed first: it exited with status 7");
}

#[test]
fn a_program_that_never_joins_is_restarted_too() {
    let script = "exit $((ALLHANDS_RANK == 1 && ALLHANDS_RESTART_COUNT < 2 ? 3 : 0))";
    for (restarts, code, text) in [(2, 0, "restart 2 of 2"), (1, 3, "no restart is left")] {
        let mut command = allhands(&format!("run -n 2 --restarts {restarts} -- sh -c"));
        Process::start(command.arg(script)).exits_with(code, text);
    }
}
