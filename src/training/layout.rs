//! Where each gradient lies in the buckets, and how the ranks check that they agree on it.
//!
//! A value's place in its bucket decides the order in which the ranks' values are added. So the layout
//! follows from the tensors' names and forms alone, and never from the order in which they were given.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::tensor::Form;
use crate::communicator::blocking::Communicator;
use crate::error::{Error, ErrorKind, Result, name_ranks, printable};
use crate::protocol::signature::hash;
use crate::reduce::ElementType;
use crate::vote::Vote;

/// All that a layout follows from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub forms: BTreeMap<String, Form>,
    pub bucket_bytes: usize,
}

pub(super) struct Layout {
    pub manifest: Manifest,
    pub slots: BTreeMap<String, Slot>,
    pub buckets: Vec<Bucket>,
}

/// The place of one tensor.
pub(super) struct Slot {
    /// The tensors are numbered from 0.
    pub number: usize,
    pub bucket: usize,
    pub bytes: Range<usize>,
}

pub(super) struct Bucket {
    pub element: ElementType,
    pub bytes: usize,
    pub tensors: usize,
}

impl Layout {
    /// Fills the buckets in the order of the names. The tensors of one layer, and of neighbouring layers,
    /// then tend to share a bucket, so a backward pass completes one bucket after another.
    pub fn new(manifest: Manifest) -> Self {
        let mut forms = Vec::from_iter(&manifest.forms);
        forms.sort_by_cached_key(|&(name, form)| (form.element as u8, natural_order(name)));
        let (mut slots, mut buckets) = (BTreeMap::new(), Vec::<Bucket>::new());
        for (number, (name, form)) in forms.into_iter().enumerate() {
            let (element, bytes) = (form.element, form.bytes());
            let fits =
                |it: &Bucket| it.element == element && it.bytes + bytes <= manifest.bucket_bytes;
            if !buckets.last().is_some_and(fits) {
                buckets.push(Bucket { element, bytes: 0, tensors: 0 });
            }
            let bucket = buckets.len() - 1;
            let start = buckets[bucket].bytes;
            buckets[bucket].bytes += bytes;
            buckets[bucket].tensors += 1;
            slots.insert(name.clone(), Slot { number, bucket, bytes: start..start + bytes });
        }
        Self { manifest, slots, buckets }
    }
}

/// A key that sorts `layer.9` before `layer.10`.
fn natural_order(name: &str) -> Vec<(usize, &[u8])> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run)).collect()
}

impl Manifest {
    /// Returns the manifest that all ranks have. A rank that has computed no gradient yet has none, but
    /// some rank must have one.
    pub fn agree(comm: &Communicator, own: Option<&Self>) -> Result<Self> {
        let hashes = comm.all_gather_value(own.map(|it| hash(format!("{it:?}").as_bytes())))?;
        let ballots = hashes.into_iter().enumerate().filter_map(|(rank, it)| Some((rank, it?)));
        let vote = Vote::count(ballots);
        let of_camp = |camp: usize| {
            let ranks = &vote.0[camp].1;
            comm.broadcast_value(own.cloned(), ranks[0]).map(|it| (it, name_ranks(ranks)))
        };
        let (first, first_ranks) = of_camp(0)?;
        if vote.0.len() == 1 {
            return Ok(first);
        }
        let (second, second_ranks) = of_camp(1)?;
        let mut names = first.forms.keys().chain(second.forms.keys());
        let name = names.find(|&name| first.forms.get(name) != second.forms.get(name));
        let subject = name.map_or("a bucket".to_owned(), |name| format!("the gradient {name:?}"));
        let [first, second] = [&first, &second].map(|it| match name {
            Some(name) => it.forms.get(name).map_or("missing".to_owned(), Form::to_string),
            None => format!("{} bytes", it.bucket_bytes),
        });
        let text = format!("{subject} is {first} on {first_ranks}, but {second} on {second_ranks}");
        Err(Error::blaming(ErrorKind::Mismatch, vote.culprits(), printable(&text)))
    }
}
