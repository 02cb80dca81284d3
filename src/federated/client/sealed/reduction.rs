//! Reductions among parties, in which the hub adds nothing.
//!
//! Each rank owns a *share* of the elements. The other ranks send it their words for that share, masked
//! if the reduction is a sum, and it combines them. The call decides who owns what: the root of a
//! `reduce` owns everything, and in a scan each rank owns everything, but only lower ranks contribute.
//! In a large all-reduce each rank owns a part, and sends its result to the others in a second round.
//!
//! A sum of floats takes an all-reduce of its scales first, and a further reduction if any value is not finite.

use std::ops::Range;

use bytes::Bytes;

use super::round::{Sealed, check_part};
use crate::call::{Buffer, Buffers, OwnFault};
use crate::federated::client::parts::even_range;
use crate::federated::client::stop::Stop;
use crate::federated::client::widen::Widening;
use crate::federated::privacy::codes::{Code, Combination, Flags, Plain};
use crate::federated::privacy::fixed_point::{
    FixedPoint, Float, MOST_PARTIES_FOR_F32, NON_FINITE_FLAGS,
};
use crate::federated::privacy::masks::{Masks, add};
use crate::protocol::collective::{Flow, Operator, Shape};
use crate::protocol::signature::Signature;
use crate::reduce::{ElementType, Op};

/// A buffer is reduced in windows of this many bytes, which bounds the memory of the parties and the hub.
const WINDOW_BYTES: usize = 16 << 20;
/// The windows of all parties together are no larger than this.
const ALL_WINDOWS_BYTES: usize = 512 << 20;
/// Words are encoded, masked and added in chunks that stay in the cache.
const CHUNK_BYTES: usize = 16 << 10;
/// If all the parties together would send no more than this, every rank owns the whole of an all-reduce.
/// That saves the second round.
const ONE_ROUND_BYTES: usize = 1 << 20;

/// The elements that one rank combines, from the ranks below `contributors`.
#[derive(Clone)]
struct Share {
    elements: Range<usize>,
    contributors: usize,
}

/// Who gets which elements of a reduction.
enum Recipients {
    /// Every rank gets all of this many elements.
    Everyone(usize),
    /// Each rank gets its share, and nothing else.
    Owners(Vec<Share>),
}

impl Sealed<'_> {
    pub(super) async fn reduce(
        &mut self,
        signature: Signature,
        buffers: &mut Buffers,
    ) -> Result<(), Stop> {
        let (rank, size) = (self.session.rank, self.session.size);
        let (description, unit) = (signature.kind.describe(), signature.element.size());
        let (len, is_in_place) = (signature.len as usize, description.shape == Shape::InPlace);
        if !is_in_place {
            buffers
                .output
                .resize(even_range(len, rank, size).len() * unit)
                .map_err(OwnFault::invalid)?;
        }
        let copies = if description.operator == Operator::OverAll { 1 } else { size };
        let window_len = (WINDOW_BYTES.min(ALL_WINDOWS_BYTES / size) / copies / unit).max(1);
        let mut written = 0;
        // An empty buffer takes its rounds too, since they show that all ranks have made this call.
        for start in (0..len.max(1)).step_by(window_len) {
            let window = start..len.min(start + window_len);
            let source: &Buffer = if is_in_place { &buffers.output } else { &buffers.input };
            let values = source.joined(window.start * unit..window.end * unit);
            let result = self
                .reduce_values(signature, &values, &recipients(signature, window, size))
                .await?;
            buffers.output.write_at(written, &result);
            written += result.len();
        }
        Ok(())
    }

    async fn reduce_values(
        &mut self,
        signature: Signature,
        values: &[u8],
        to: &Recipients,
    ) -> Result<Bytes, Stop> {
        use ElementType::{Bf16, F16, F32, F64};
        let (element, op) = (signature.element, signature.op.expect("a reduction has an operator"));
        match (element, op) {
            (F64, Op::Sum | Op::Average) => self.sum::<f64>(values, to).await,
            (F32, Op::Sum | Op::Average) => self.sum_f32(values, to).await,
            (F16 | Bf16, Op::Sum | Op::Average) => {
                let Widening { widen, narrow, .. } = Widening::of(element).expect("it has 16 bits");
                Ok(narrow(&self.sum_f32(&widen(values), to).await?))
            }
            _ => Ok(self.combine(&Plain { values, element, op }, to).await?.into()),
        }
    }

    async fn sum_f32(&mut self, values: &[u8], to: &Recipients) -> Result<Bytes, Stop> {
        if self.session.size <= MOST_PARTIES_FOR_F32 {
            return self.sum::<f32>(values, to).await;
        }
        let Widening { widen, narrow, .. } = Widening::OF_F32;
        Ok(narrow(&self.sum::<f64>(&widen(values), to).await?))
    }

    async fn sum<F: Float>(&mut self, values: &[u8], to: &Recipients) -> Result<Bytes, Stop> {
        let mut code = FixedPoint::<F>::new(values, self.session.size);
        let needs = code.needs();
        let needs =
            self.combine(&Flags::new(&needs, 8), &Recipients::Everyone(needs.len())).await?;
        // A party that led two others to different scales could tell their values apart in the sum.
        self.keys.confirm(&needs);
        let has_non_finite = code.agree(&needs);
        let mut sums = self.combine(&code, to).await?;
        if has_non_finite {
            let flags =
                self.combine(&Flags::new(&code.non_finite_flags(), NON_FINITE_FLAGS), to).await?;
            FixedPoint::<F>::set_non_finite(&mut sums, &flags);
        }
        Ok(sums.into())
    }

    /// Reduces what `code` encodes, and returns the elements that this rank gets.
    async fn combine(&mut self, code: &dyn Code, to: &Recipients) -> Result<Vec<u8>, Stop> {
        let (rank, size) = (self.session.rank, self.session.size);
        let len = match to {
            Recipients::Owners(shares) => return self.combine_shares(code, shares).await,
            Recipients::Everyone(len) => *len,
        };
        let is_small = len * code.encoded_bytes() * size * (size - 1) <= ONE_ROUND_BYTES;
        let elements = |owner| if is_small { 0..len } else { even_range(len, owner, size) };
        let shares = Vec::from_iter(
            (0..size).map(|it| Share { elements: elements(it), contributors: size }),
        );
        let own = self.combine_shares(code, &shares).await?;
        if is_small {
            return Ok(own);
        }
        let inbox = self.exchange(|request| request.extend_from_slice(&own), |_, _, _| ()).await?;
        let parts =
            Vec::from_iter((0..size).map(|it| if it == rank { &own } else { inbox.shared(it) }));
        for (from, part) in parts.iter().enumerate() {
            check_part(from, part, elements(from).len() * code.result_bytes())?;
        }
        Ok(parts.concat())
    }

    /// Sends each owner our words for its share, and returns the result of our own share.
    async fn combine_shares(&mut self, code: &dyn Code, shares: &[Share]) -> Result<Vec<u8>, Stop> {
        let (rank, combination, encoded) =
            (self.session.rank, code.combination(), code.encoded_bytes());
        let chunks = |Range { start, end }: Range<usize>| {
            let len = CHUNK_BYTES / encoded;
            (start..end).step_by(len).map(move |at| at..end.min(at + len))
        };
        let inbox = self.exchange(
            |_| (),
            |keys, owner, request| {
                let Share { elements, contributors } = shares[owner].clone();
                if rank >= contributors || elements.is_empty() {
                    return;
                }
                let mut masks = match combination {
                    Combination::MaskedSum { word_bytes } => {
                        Some(Masks::new(keys, owner, contributors, word_bytes))
                    }
                    Combination::Visible(_) => None,
                };
                for chunk in chunks(elements) {
                    let start = request.len();
                    request.resize(start + chunk.len() * encoded, 0);
                    code.encode(chunk.clone(), &mut request[start..]);
                    masks.iter_mut().for_each(|it| it.apply(chunk.start, &mut request[start..]));
                }
            },
        );
        let inbox = inbox.await?;

        let Share { elements, contributors } = shares[rank].clone();
        for from in (0..contributors).filter(|&from| from != rank) {
            check_part(from, inbox.part(from), elements.len() * encoded)?;
        }
        let (mut words, mut result) =
            (Vec::new(), Vec::with_capacity(elements.len() * code.result_bytes()));
        for chunk in chunks(elements.clone()) {
            words.resize(chunk.len() * encoded, 0);
            let at =
                (chunk.start - elements.start) * encoded..(chunk.end - elements.start) * encoded;
            let mut theirs =
                (0..contributors).filter(|&it| it != rank).map(|it| &inbox.part(it)[at.clone()]);
            if rank < contributors {
                code.encode(chunk.clone(), &mut words);
            } else if let Some(first) = theirs.next() {
                words.copy_from_slice(first);
            }
            theirs.for_each(|theirs| match combination {
                Combination::MaskedSum { word_bytes } => add(word_bytes, &mut words, theirs, false),
                Combination::Visible(kernel) => kernel(&mut words, theirs),
            });
            let start = result.len();
            result.resize(start + chunk.len() * code.result_bytes(), 0);
            code.decode(chunk, &words, &mut result[start..]);
        }
        Ok(result)
    }
}

/// Who gets which elements of `window`, counted from the window's start.
fn recipients(signature: Signature, window: Range<usize>, size: usize) -> Recipients {
    let description = signature.kind.describe();
    let (whole, nothing) = (0..window.len(), 0..0);
    let share = |owner: usize| {
        let (elements, contributors) = match (description.operator, description.shape) {
            (Operator::UpToOwnRank, _) => (whole.clone(), owner + 1),
            (Operator::BelowOwnRank, _) => (whole.clone(), owner),
            (_, Shape::Scatter(_)) => {
                let own = even_range(signature.len as usize, owner, size);
                let within = |at: usize| at.clamp(window.start, window.end) - window.start;
                (within(own.start)..within(own.end), size)
            }
            _ if owner == signature.root as usize => (whole.clone(), size),
            _ => (nothing.clone(), size),
        };
        Share { elements, contributors }
    };
    match (description.flow, description.operator, description.shape) {
        (Flow::AmongAll, Operator::OverAll, Shape::InPlace) => Recipients::Everyone(window.len()),
        _ => Recipients::Owners((0..size).map(share).collect()),
    }
}
