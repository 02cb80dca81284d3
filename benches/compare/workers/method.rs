//! The timed work, for libraries called from Rust. `README.md` beside this file specifies it.

use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::channel::mpsc;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One rank of a group. Buffers go in and come back, which suits every handle without a copy.
pub trait Library {
    fn rank(&self) -> usize;
    fn world_size(&self) -> usize;
    async fn all_reduce(&self, data: Vec<f32>) -> Result<Vec<f32>>;
    async fn broadcast(&self, data: Vec<f32>, root: usize) -> Result<Vec<f32>>;
    async fn all_gather(&self, part: Vec<f32>, all: Vec<f32>) -> Result<(Vec<f32>, Vec<f32>)>;
}

/// Carries out the harness's orders until it closes the socket.
pub async fn serve(library: &impl Library, socket: &str) -> Result<()> {
    let mut harness = UnixStream::connect(socket)?;
    writeln!(harness, "{} {}", library.rank(), library.world_size())?;
    let mut orders = lines_of(harness.try_clone()?);
    let mut worker = Worker { library, data: Vec::new(), part: Vec::new() };
    while let Some(order) = orders.next().await {
        let [collective, bytes, calls, bursts] = order.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("malformed order: {order}").into());
        };
        let (length, calls) = (bytes.parse::<usize>()? / size_of::<f32>(), calls.parse()?);
        let mut nanoseconds = Vec::new();
        for _ in 0..bursts.parse::<usize>()? {
            let elapsed = match collective {
                "all_reduce" => worker.all_reduce_burst(length, calls).await?,
                "broadcast" => worker.broadcast_burst(length, calls).await?,
                "all_gather" => worker.all_gather_burst(length, calls).await?,
                _ => return Err(format!("unknown collective: {collective}").into()),
            };
            nanoseconds.push(elapsed.as_nanos().to_string());
        }
        writeln!(harness, "{}", nanoseconds.join(" "))?;
    }
    Ok(())
}

/// Reads on a thread of its own, so that a library that shares our executor stays alive.
fn lines_of(stream: UnixStream) -> mpsc::UnboundedReceiver<String> {
    let (sender, receiver) = mpsc::unbounded();
    std::thread::spawn(move || {
        let mut lines = BufReader::new(stream).lines().map_while(std::io::Result::ok);
        lines.try_for_each(|line| sender.unbounded_send(line))
    });
    receiver
}

/// The buffers keep their capacity from order to order, so that no timed call meets a new page.
struct Worker<'a, L> {
    library: &'a L,
    data: Vec<f32>,
    part: Vec<f32>,
}

impl<L: Library> Worker<'_, L> {
    async fn all_reduce_burst(&mut self, length: usize, calls: usize) -> Result<Duration> {
        let mut data = Ramp::of_rank(self.library.rank()).fill(&mut self.data, length);

        let start = self.start().await?;
        for _ in 0..calls {
            data = self.library.all_reduce(data).await?;
        }
        let elapsed = self.stop(start).await?;

        let ranks = self.library.world_size() as f32;
        let step = (0..calls).fold(1.0, |step, _| step * ranks);
        Ramp { first: step * (ranks + 1.0) / 2.0, step }.check(&data)?;
        self.data = data;
        Ok(elapsed)
    }

    async fn broadcast_burst(&mut self, length: usize, calls: usize) -> Result<Duration> {
        let (rank, ranks) = (self.library.rank(), self.library.world_size());
        let mut data = Ramp::of_rank(rank).fill(&mut self.data, length);

        let start = self.start().await?;
        for root in (0..ranks).cycle().take(calls) {
            if rank == root {
                data[0] += 1.0;
            }
            data = self.library.broadcast(data, root).await?;
        }
        let elapsed = self.stop(start).await?;

        data[0] -= calls as f32;
        Ramp::of_rank(0).check(&data)?;
        self.data = data;
        Ok(elapsed)
    }

    async fn all_gather_burst(&mut self, length: usize, calls: usize) -> Result<Duration> {
        let part_length = length / self.library.world_size();
        let mut part = Ramp::of_rank(self.library.rank()).fill(&mut self.part, part_length);
        let mut all = Ramp { first: 0.0, step: 0.0 }.fill(&mut self.data, length);

        let start = self.start().await?;
        for _ in 0..calls {
            part[0] += 1.0;
            (part, all) = self.library.all_gather(part, all).await?;
        }
        let elapsed = self.stop(start).await?;

        for (rank, gathered) in all.chunks_mut(part_length).enumerate() {
            gathered[0] -= calls as f32;
            Ramp::of_rank(rank).check(gathered)?;
        }
        (self.part, self.data) = (part, all);
        Ok(elapsed)
    }

    async fn start(&self) -> Result<Instant> {
        self.library.all_reduce(vec![0.0; self.library.world_size()]).await?;
        Ok(Instant::now())
    }

    async fn stop(&self, start: Instant) -> Result<Duration> {
        let elapsed = start.elapsed();
        self.library.all_reduce(vec![0.0; self.library.world_size()]).await?;
        Ok(elapsed)
    }
}

/// The values `first + step * (index % PERIOD)`.
struct Ramp {
    first: f32,
    step: f32,
}

impl Ramp {
    const PERIOD: usize = 1021;

    fn of_rank(rank: usize) -> Self {
        Self { first: (rank + 1) as f32, step: 1.0 }
    }

    fn period(&self, length: usize) -> Vec<f32> {
        (0..length.min(Self::PERIOD) as u16)
            .map(|i| self.first + self.step * f32::from(i))
            .collect()
    }

    /// Takes the allocation out of `spare`.
    fn fill(&self, spare: &mut Vec<f32>, length: usize) -> Vec<f32> {
        let (mut values, period) = (std::mem::take(spare), self.period(length));
        values.clear();
        values.reserve_exact(length);
        while values.len() < length {
            values.extend_from_slice(&period[..period.len().min(length - values.len())]);
        }
        values
    }

    fn check(&self, values: &[f32]) -> Result<()> {
        let period = self.period(values.len());
        // Comparing bytes is a `memcmp`, several times as fast as comparing floats.
        let matches = |chunk: &[f32]| {
            bytemuck::cast_slice::<_, u8>(&period).starts_with(bytemuck::cast_slice(chunk))
        };
        if values.chunks(Self::PERIOD).all(matches) { Ok(()) } else { Err("wrong result".into()) }
    }
}
