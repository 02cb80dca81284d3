//! Builds every collective from sealed messages between the parties, which the hub only passes on.

mod reduction;
mod round;

use std::ops::Range;

use bytes::{Bytes, BytesMut};

use super::parts::{check_len, even_range, merge_all};
use super::stop::Stop;
use crate::call::{Buffer, Buffers, OwnFault, Received};
use crate::protocol::collective::{Cut, Data, Flow, Operator, Shape};
use crate::protocol::signature::Signature;
use round::check_part;
pub(super) use round::{Sealed, agree_on_keys, open_reason, seal_reason};

/// Every party sends every other party a message in each round, so the hub's work grows with the square
/// of their number.
pub(super) const MOST_PARTIES: usize = 1024;

impl Sealed<'_> {
    pub async fn run(&mut self, signature: Signature, buffers: &mut Buffers) -> Result<(), Stop> {
        match signature.kind.describe().operator {
            Operator::Unused => self.deliver(signature, buffers).await,
            _ => self.reduce(signature, buffers).await,
        }
    }

    /// Runs a collective that only moves data. Each part is sealed for the ranks that the call gives it to.
    async fn deliver(&mut self, signature: Signature, buffers: &mut Buffers) -> Result<(), Stop> {
        let Buffers { input, output, part_bytes, merge, received, .. } = buffers;
        let (rank, size, root) = (self.session.rank, self.session.size, signature.root as usize);
        let (description, unit) = (signature.kind.describe(), signature.element.size());
        let source: &Buffer = if description.shape == Shape::InPlace { output } else { input };
        let is_cut = matches!(description.shape, Shape::Scatter(_) | Shape::Exchange(_));
        let is_shared = !is_cut && description.flow != Flow::ToRoot;
        let part_for = |to: usize| match description.cut(rank == root) {
            Some(Cut::Evenly) => {
                let elements = even_range(source.len() / unit, to, size);
                elements.start * unit..elements.end * unit
            }
            Some(Cut::ByCounts) => {
                let start = part_bytes[..to].iter().sum::<u64>() as usize;
                start..start + part_bytes[to] as usize
            }
            None if description.reads(rank == root) && (is_shared || to == root) => 0..source.len(),
            None => 0..0,
        };
        check_len(source.len())?;
        let write = |wanted: bool, range: Range<usize>, request: &mut BytesMut| {
            source.pieces(range).filter(|_| wanted).for_each(|it| request.extend_from_slice(it));
        };
        let inbox = self
            .exchange(
                |request| write(is_shared, part_for(rank), request),
                |_, to, request| write(!is_shared, part_for(to), request),
            )
            .await?;
        if !description.writes(rank == root) {
            return Ok(());
        }

        let own = Bytes::from(source.joined(part_for(rank)).into_owned());
        let senders = if description.flow == Flow::FromRoot { root..root + 1 } else { 0..size };
        let expected = match description.data {
            Data::UnequalArrays | Data::Values => None,
            _ if description.flow == Flow::FromRoot => Some(output.len()),
            _ => Some(own.len()),
        };
        let mut parts = Vec::with_capacity(senders.len());
        for from in senders {
            let part = match is_shared {
                _ if from == rank => &own[..],
                true => inbox.shared(from),
                false => inbox.part(from),
            };
            check_part(from, part, expected.unwrap_or(part.len() / unit * unit))?;
            parts.push(part);
        }
        let merged;
        if let Some(merge) = merge.take() {
            merged =
                merge_all(parts.drain(..).map(Bytes::copy_from_slice).collect(), merge).await?;
            parts.push(&merged);
        }
        output.resize(parts.iter().map(|part| part.len()).sum()).map_err(OwnFault::invalid)?;
        let mut written = 0;
        for part in &parts {
            output.write_at(written, part);
            written += part.len();
        }
        if expected.is_none() {
            *received = Received::Parts(parts.iter().map(|part| part.len() as u64).collect());
        }
        Ok(())
    }
}
