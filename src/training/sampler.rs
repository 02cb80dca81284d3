//! Which samples each rank trains on in each step.

use std::ops::Range;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::shuffle::{derive, shuffled};
use crate::error::{Error, ErrorKind, Result};

const FORMAT: u32 = 1;

/// Divides a data set into batches, and each batch among the ranks.
///
/// The batch of a step depends on the settings and on the step's number, but not on the group. So each
/// epoch uses each sample once, however the group changes on the way.
///
/// A batch is cut into [micro-batches](MicroBatch), which are dealt out to the ranks in turn. By default
/// there is one for each rank of the largest group so far. When a rank is lost, the micro-batches stay as
/// they are and a survivor computes one more. So no rank needs more memory than before, and whatever
/// depends on a micro-batch as a whole, such as batch normalisation, gives the same result as before.
///
/// serde saves and loads a sampler whole, with a format version.
///
/// ```
/// use allhands::training::Sampler;
///
/// let mut sampler = Sampler::new(10, 5)?.shuffle(false);
/// sampler.widen(3);
/// sampler.advance();
/// // Two of the three ranks are left, so rank 0 has two micro-batches.
/// let share = sampler.share(0, 2);
/// assert_eq!((&share[0].indices[..], share[0].weight), (&[5, 6][..], 0.4));
/// assert_eq!((&share[1].indices[..], share[1].weight), (&[9][..], 0.2));
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sampler(Stored);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename = "Sampler")]
struct Stored {
    #[serde(deserialize_with = "known_format")]
    format: u32,
    samples: usize,
    batch_size: usize,
    seed: u64,
    shuffle: bool,
    drop_last: bool,
    micro_batch_size: Option<usize>,
    largest_group: usize,
    step: u64,
}

/// The samples that a rank computes a gradient for at one time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MicroBatch {
    /// The samples' places in the data set. There is at least one.
    pub indices: Vec<usize>,
    /// The fraction of the batch that these samples are. The mean over the batch is the sum of each
    /// micro-batch's mean times its weight.
    pub weight: f64,
    /// A seed for random choices such as dropout. It is the same whichever rank has the micro-batch.
    pub seed: u64,
}

impl Sampler {
    /// A sampler of the indices `0..samples`, at step 0. `batch_size` counts the samples of one step on all
    /// ranks together.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if either number is 0.
    pub fn new(samples: usize, batch_size: usize) -> Result<Self> {
        Self::checked(Stored {
            format: FORMAT,
            samples,
            batch_size,
            seed: 0,
            shuffle: true,
            drop_last: false,
            micro_batch_size: None,
            largest_group: 1,
            step: 0,
        })
    }

    /// Selects the order of each epoch, and the micro-batches' seeds. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self(Stored { seed, ..self.0 })
    }

    /// Whether each epoch has a random order of its own, as it has by default.
    #[must_use]
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self(Stored { shuffle, ..self.0 })
    }

    /// Leaves out the last batch of each epoch if it is smaller than the others.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if that would leave no batch.
    pub fn drop_last(self) -> Result<Self> {
        Self::checked(Stored { drop_last: true, ..self.0 })
    }

    /// Cuts each batch into the fewest micro-batches that have at most `size` samples. They then do not
    /// depend on the group at all, and are the same as those of a single process.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `size` is 0.
    pub fn micro_batch_size(self, size: usize) -> Result<Self> {
        Self::checked(Stored { micro_batch_size: Some(size), ..self.0 })
    }

    /// The steps that are complete, which is also the number of the present step.
    pub fn step(&self) -> u64 {
        self.0.step
    }

    /// The epochs that are complete.
    pub fn epoch(&self) -> u64 {
        self.0.step / self.steps_per_epoch()
    }

    /// The batches in one epoch.
    pub fn steps_per_epoch(&self) -> u64 {
        let Stored { samples, batch_size, drop_last, .. } = self.0;
        (if drop_last { samples / batch_size } else { samples.div_ceil(batch_size) }) as u64
    }

    /// The samples in the present step's batch.
    pub fn batch_len(&self) -> usize {
        self.batch().len()
    }

    /// The micro-batches in the present step's batch.
    pub fn micro_batches(&self) -> usize {
        let length = self.batch_len();
        self.0.micro_batch_size.map_or(self.0.largest_group.min(length), |it| length.div_ceil(it))
    }

    /// The micro-batches of the present step that `rank` computes. There are none for some ranks if the
    /// batch has fewer micro-batches than the group has ranks.
    ///
    /// # Panics
    ///
    /// If `rank` is not below `world_size`.
    pub fn share(&self, rank: usize, world_size: usize) -> Vec<MicroBatch> {
        assert!(rank < world_size, "a group of {world_size} has no rank {rank}");
        let (batch, count) = (self.batch(), self.micro_batches());
        let (smallest, larger) = (batch.len() / count, batch.len() % count);
        let start = |number: usize| batch.start + number * smallest + number.min(larger);
        let order = derive(derive(self.0.seed, 0), self.epoch());
        let index = |at| if self.0.shuffle { shuffled(at, self.0.samples, order) } else { at };
        let micro_batch = |number| {
            let indices = Vec::from_iter((start(number)..start(number + 1)).map(index));
            let weight = indices.len() as f64 / batch.len() as f64;
            let seed = derive(derive(derive(self.0.seed, 1), self.0.step), number as u64);
            MicroBatch { indices, weight, seed }
        };
        (rank..count).step_by(world_size).map(micro_batch).collect()
    }

    /// Goes on to the next step.
    pub fn advance(&mut self) {
        self.0.step = self.0.step.saturating_add(1);
    }

    /// Notes that the group has `world_size` ranks. If no group was as large, batches are cut into that many
    /// micro-batches from now on, unless [their size](Self::micro_batch_size) is set.
    pub fn widen(&mut self, world_size: usize) {
        self.0.largest_group = self.0.largest_group.max(world_size);
    }

    /// Takes the position of `other`, which was saved earlier or comes from another rank. Only the size of
    /// the micro-batches may differ between the two, and this sampler keeps its own.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Mismatch`] if any other setting differs, as the position would then mean other samples.
    pub fn resume(&mut self, other: &Self) -> Result<()> {
        let (ours, theirs) = (self.batching(), other.batching());
        if ours != theirs {
            let text = format!("a sampler of {ours} cannot go on from a sampler of {theirs}");
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        self.0 = Stored { micro_batch_size: self.0.micro_batch_size, ..other.0 };
        Ok(())
    }

    /// The settings that all ranks must agree on, in words.
    pub fn settings(&self) -> String {
        let limit = self.0.micro_batch_size.map(|it| format!(", in micro-batches of up to {it}"));
        self.batching() + &limit.unwrap_or_default()
    }

    fn batching(&self) -> String {
        let Stored { samples, batch_size, seed, shuffle, drop_last, .. } = self.0;
        let order = if shuffle { "shuffled" } else { "unshuffled" };
        let whole = if drop_last { "whole " } else { "" };
        format!("{samples} {order} samples in {whole}batches of {batch_size} with seed {seed}")
    }

    /// The present batch's positions in its epoch's order.
    fn batch(&self) -> Range<usize> {
        let start = (self.0.step % self.steps_per_epoch()) as usize * self.0.batch_size;
        start..start + self.0.batch_size.min(self.0.samples - start)
    }

    fn checked(stored: Stored) -> Result<Self> {
        let Stored { samples, batch_size, .. } = stored;
        let fault = if samples == 0 {
            "a sampler needs at least one sample".to_owned()
        } else if batch_size == 0 {
            "a batch needs at least one sample".to_owned()
        } else if stored.micro_batch_size == Some(0) {
            "a micro-batch needs at least one sample".to_owned()
        } else if stored.largest_group == 0 {
            "a group needs at least one rank".to_owned()
        } else if stored.drop_last && samples < batch_size {
            format!("drop_last leaves nothing of {samples} samples in batches of {batch_size}")
        } else {
            return Ok(Self(stored));
        };
        Err(Error::new(ErrorKind::InvalidInput, fault))
    }
}

impl Serialize for Sampler {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Sampler {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::checked(Stored::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

fn known_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        FORMAT => Ok(FORMAT),
        other => Err(de::Error::custom(format!(
            "the sampler is in format {other}, but this release of allhands reads format {FORMAT}"
        ))),
    }
}
