//! One rank of a generated job, through the Rust handles. `docs/testing.md` describes its files.
//!
//! Its arguments are the job's folder, the rank, and `local` if it is to use `join_local`.

mod asynchronous;
mod blocking;
mod described;
mod step;

use std::fs::{self, File};
use std::io::{Write, stderr};
use std::path::Path;
use std::time::Duration;

use allhands::{Communicator, Config, Element, Result, binding};
use bytemuck::Pod;
use futures::FutureExt;
use futures::future::ready;
use half::{bf16, f16};
use tracing_subscriber::EnvFilter;

use step::{Parts, Pending, Step, bytes};

/// A rank's handles to one group. After `join_local` there is no blocking handle.
struct Handles {
    asynchronous: Communicator,
    blocking: Option<allhands::blocking::Communicator>,
}

impl Handles {
    fn of(blocking: allhands::blocking::Communicator) -> Self {
        Self { asynchronous: binding::asynchronous(&blocking).clone(), blocking: Some(blocking) }
    }

    fn local(asynchronous: Communicator) -> Self {
        Self { asynchronous, blocking: None }
    }

    async fn sub_group(&self, step: &Step) -> Result<Self> {
        match (&self.blocking, step.color.zip(step.key)) {
            (Some(comm), Some((color, key))) => comm.split(color, key).map(Self::of),
            (Some(comm), None) => comm.duplicate().map(Self::of),
            (None, Some((color, key))) => {
                self.asynchronous.split(color, key).await.map(Self::local)
            }
            (None, None) => self.asynchronous.duplicate().await.map(Self::local),
        }
    }

    fn call(&self, step: &Step, inputs: &[u8]) -> Pending {
        let call = match step.element.as_str() {
            "int8" => Self::call_on::<i8>,
            "int16" => Self::call_on::<i16>,
            "int32" => Self::call_on::<i32>,
            "int64" => Self::call_on::<i64>,
            "uint8" => Self::call_on::<u8>,
            "uint16" => Self::call_on::<u16>,
            "uint32" => Self::call_on::<u32>,
            "uint64" => Self::call_on::<u64>,
            "float16" => Self::call_on::<f16>,
            "bfloat16" => Self::call_on::<bf16>,
            "float32" => Self::call_on::<f32>,
            "float64" => Self::call_on::<f64>,
            other => panic!("there is no element type {other}"),
        };
        call(self, step, &inputs[step.input.0..step.input.1])
    }

    fn call_on<T: Element + Pod>(&self, step: &Step, input: &[u8]) -> Pending {
        let comm = &self.asynchronous;
        match self.blocking.as_ref().filter(|_| !step.start) {
            Some(comm) => {
                let outcome = described::run::<T>(comm, step, input)
                    .unwrap_or_else(|| blocking::call::<T>(comm, step, input));
                ready(outcome).boxed_local()
            }
            None => described::start::<T>(comm, step, input)
                .unwrap_or_else(|| asynchronous::call::<T>(comm, step, input)),
        }
    }
}

async fn interpret(folder: &Path, rank: &str, is_local: bool) -> Result<()> {
    let inputs = fs::read(folder.join("inputs")).unwrap();
    let steps = fs::read_to_string(folder.join(format!("{rank}.steps"))).unwrap();
    let mut results = File::create(folder.join(format!("{rank}.results"))).unwrap();
    let mut record = |number: usize, parts: Parts| {
        let head = [number, parts.len()].into_iter().chain(parts.iter().map(Vec::len));
        let head = Vec::from_iter(head.map(|word| word as u64));
        results.write_all(&[bytes(&head), parts.concat()].concat()).unwrap();
    };

    let mut groups = vec![match is_local {
        true => Handles::local(Communicator::join_local(Config::from_env()?).await?),
        false => Handles::of(allhands::blocking::Communicator::join(Config::from_env()?)?),
    }];
    let mut started: Vec<(usize, Pending)> = Vec::new();
    for (number, line) in steps.lines().enumerate() {
        let step: Step = serde_json::from_str(line).unwrap();
        let group = groups.last().unwrap();
        let mut parts = Parts::new();
        match step.call.as_str() {
            "pause" => tokio::time::sleep(Duration::from_secs_f64(step.seconds)).await,
            "wait" => {
                for (number, pending) in started.drain(..) {
                    record(number, pending.await?);
                }
            }
            "split" | "duplicate" => {
                let sub_group = group.sub_group(&step).await?;
                let comm = &sub_group.asynchronous;
                parts.push(bytes(&[comm.rank() as u64, comm.world_size() as u64]));
                groups.push(sub_group);
            }
            "close" => groups.pop().unwrap().asynchronous.close().await?,
            _ if step.start => {
                started.push((number, group.call(&step, &inputs)));
                continue;
            }
            _ => parts = group.call(&step, &inputs).await?,
        }
        record(number, parts);
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let log = tracing_subscriber::fmt().with_env_filter(EnvFilter::from_default_env());
    log.with_writer(stderr).with_ansi(false).init();
    let arguments = Vec::from_iter(std::env::args());
    let is_local = arguments.get(3).is_some_and(|word| word == "local");
    let work = interpret(Path::new(&arguments[1]), &arguments[2], is_local);
    tokio::task::LocalSet::new().run_until(work).await
}
