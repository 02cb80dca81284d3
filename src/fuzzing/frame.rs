//! Fuzzes the bytes of a data link, which an engine reads in the middle of several calls.
//!
//! The input's first byte chooses the traffic class, whether there are checksums, and how many bytes
//! arrive at a time.

use std::panic::Location;
use std::sync::Arc;

use super::script::Script;
use crate::algorithms::{Medium, Planner, Tuning};
use crate::call::{Buffer, Call, Envelope, Intake, Request, Selector, Site, Stub, Ticket};
use crate::config::Algorithm;
use crate::engine::{Engine, Input, Members, Waiter};
use crate::error::{Error, ErrorKind};
use crate::protocol::collective::Kind;
use crate::protocol::frame::{Label, Note, Stamp};
use crate::protocol::handshake::TrafficClass;
use crate::protocol::signature::Signature;
use crate::reduce::{ElementType, Op};
use crate::transport::with_checksums;

const ELEMENT: ElementType = ElementType::U32;
const LEN: usize = 4;
const BYTES: usize = 16;

fn signatures() -> [Signature; 2] {
    let sum =
        Signature { op: Some(Op::Sum), ..Signature::new(Kind::AllReduce, ELEMENT, LEN as u64) };
    [sum, Signature::new(Kind::AllGatherV, ELEMENT, 0)]
}

/// Inputs that finish every call of one class.
pub fn seeds() -> Vec<Vec<u8>> {
    let [sum, gather] = signatures();
    let stamp = |call, signature, hash| Stamp { generation: 0, call, signature, hash };
    let (sum, gather) =
        (stamp(0, sum, sum.extend(0)), stamp(1, gather, gather.extend(sum.extend(0))));
    let label = |tag| Label { tag, element: ELEMENT, bytes: BYTES };
    let collectives = [
        &sum.header(BYTES)[..],
        &[1, 2],
        &gather.header(8),
        &[BYTES as u64],
        &gather.header(BYTES),
        &[3, 4],
    ];
    let messages = [
        &Note::Eager(label(1)).header(0)[..],
        &[1, 2],
        &Note::Offer(label(0)).header(0),
        &Note::Accept { id: 0 }.header(0),
        &Note::Delivery { id: 0 }.header(0),
        &[3, 4],
    ];
    let seed =
        |mode: u8, words: [&[u64]; 6]| [&[mode], bytemuck::cast_slice(&words.concat())].concat();
    vec![seed(0x10, collectives), seed(0xf1, messages)]
}

/// Whatever arrives, every call gets exactly one answer.
pub fn feed(bytes: &[u8]) {
    outcomes(bytes);
}

fn outcomes(bytes: &[u8]) -> Vec<bool> {
    let Some((&mode, bytes)) = bytes.split_first() else { return Vec::new() };
    let members = Members::on_one_host(0, 2);
    let tuning = Tuning::for_medium(Medium::Memory);
    let planner = Planner::new(0, &members.hosts, tuning, Algorithm::Auto, false);
    let mut engine = Engine::new(members, 0, planner, Arc::default());
    let class = if mode & 1 == 0 { TrafficClass::Collectives } else { TrafficClass::Messages };
    let link = Script::new(bytes, usize::from(mode >> 2) + 1);
    let link = if mode & 2 == 0 { link } else { with_checksums(link) };
    engine.handle(Input::Link { class, peer: 1, link: Ok(link) });

    let begin = |call: Call| {
        let ticket = Ticket::new(call.site, call.is_message(), false);
        let waiter = || Waiter::Ticket(Stub::of(&ticket));
        engine
            .begin(call, true, |moved| moved > 0, waiter)
            .into_iter()
            .for_each(|it| ticket.finish(Ok(it)));
        ticket
    };
    let tickets: Vec<_> = calls(class).into_iter().map(begin).collect();
    while engine.step() > 0 {}
    engine.handle(Input::Cancel(Error::new(ErrorKind::LinkLost, "the input has ended")));
    engine.step();
    engine.outbox.answer();
    assert!(tickets.iter().all(|ticket| ticket.is_finished()), "a call hangs");
    tickets.iter().map(|ticket| ticket.take().is_ok()).collect()
}

/// The calls' outputs have fixed sizes, since a peer may rightly send gigabytes to an output that
/// can grow.
fn calls(class: TrafficClass) -> Vec<Call> {
    let call = |request, input, output| {
        let [input, output] = [input, output].map(|len| Buffer::owned(vec![0u32; len]));
        Call::new(request, input, output, Site { location: Location::caller(), foreign: None })
    };
    let [sum, gather] = signatures().map(Request::Collective);
    let receive = |tag| {
        Request::Receive(Selector {
            pattern: (Some(1), Some(tag)),
            element: ELEMENT,
            intake: Intake::Exact,
        })
    };
    match class {
        TrafficClass::Collectives => vec![call(sum, 0, LEN), call(gather, LEN, 2 * LEN)],
        TrafficClass::Messages => vec![
            call(receive(0), 0, LEN),
            call(receive(1), 0, LEN),
            call(Request::Send(Envelope { peer: 1, tag: 0, element: ELEMENT }), 20_000, 0),
        ],
    }
}

#[test]
fn the_seeds_are_valid() {
    assert_eq!(seeds().iter().flat_map(|seed| outcomes(seed)).collect::<Vec<_>>(), [true; 5]);
}
