//! Tests that every kind of message and header is encoded as the bytes in `golden.txt`.
//!
//! An existing line of that file may change only with a new version of the wire format. A new message
//! adds a line, and a new collective lengthens the line `kinds`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::collective::Kind;
use super::control::*;
use super::frame::{Label, Note, Stamp};
use super::handshake::{Answer, Challenge, Greeting, Hello, Purpose, Role, Side, TrafficClass};
use super::signature::Signature;
use super::status::{RankState, RankStatus, Status};
use super::{envelope, trace, value};
use crate::compress::Compression;
use crate::config::{Algorithm, Config, Stay, Token};
use crate::error::{Error, ErrorKind};
use crate::member_id::MemberId;
use crate::reduce::{ElementType, Op};

fn line(name: &str, bytes: &[u8]) -> String {
    format!("{name} {}\n", bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

fn message(name: &str, message: impl Serialize) -> String {
    line(name, &envelope::seal(&message).unwrap())
}

fn reduce() -> Signature {
    Signature { op: Some(Op::Max), root: 2, ..Signature::new(Kind::Reduce, ElementType::F32, 3) }
}

fn handshake() -> [String; 6] {
    let [dialler, listener] = [1, 2].map(|byte| Greeting::new(true, [byte; 16]));
    let challenge = Challenge { token: &Token("secret".into()), dialler, listener };
    let purpose = Purpose::Link(4, TrafficClass::Messages, Role::FirstOf(5));
    [
        line("greeting", &dialler.to_bytes()),
        line(
            "proofs",
            [Side::Dialler, Side::Listener].map(|it| challenge.prove(it)).as_flattened(),
        ),
        message("hello", Hello { job: 1, from: 2, to: 3, purpose }),
        message("purposes", [Purpose::Probe, Purpose::TakeOver]),
        message("roles", [Role::Only, Role::Further]),
        message(
            "answers",
            [
                Answer::Accepted,
                Answer::Crossed,
                Answer::WrongPeer,
                Answer::Coordinator("a".into()),
                Answer::Declined,
            ],
        ),
    ]
}

fn frames() -> [String; 2] {
    let stamp = Stamp { generation: 1, call: 2, signature: reduce(), hash: reduce().extend(0) };
    let label = Label { tag: 3, element: ElementType::I16, bytes: 4 };
    let (offer, accept) = (Note::Offer(label), Note::Accept { id: 5 });
    let (delivery, decline) = (Note::Delivery { id: 5 }, Note::Decline { id: 5 });
    let notes = [Note::Eager(label), offer, accept, delivery, decline, Note::Cleared(6)];
    [
        line("collective", bytemuck::bytes_of(&stamp.header(12))),
        line("notes", bytemuck::cast_slice(&notes.map(|note| note.header(1)))),
    ]
}

fn enums() -> [String; 8] {
    use {Algorithm::*, ErrorKind::*, Kind::*, Op::*, RankState::*};
    let kinds = [
        AllReduce,
        Reduce,
        ReduceScatter,
        Broadcast,
        AllGather,
        AllGatherV,
        Gather,
        Scatter,
        AllToAll,
        AllToAllV,
        Barrier,
        BroadcastValue,
        AllGatherValue,
        AllReduceValue,
        Split,
        Duplicate,
        Newcomers,
        Admit,
        Scan,
        ExclusiveScan,
        GatherV,
        ScatterV,
        GatherValue,
        ScatterValue,
    ];
    assert_eq!(kinds, <Kind as strum::VariantArray>::VARIANTS, "a collective is missing here");
    let elements: [ElementType; 12] = strum::VariantArray::VARIANTS.try_into().unwrap();
    let ops = [Sum, Product, Min, Max, BitAnd, BitOr, BitXor];
    let algorithms =
        [Auto, RecursiveDoubling, HalvingDoubling, Ring, TwoLevel, Tree, ScatterGather, Bruck];
    let errors = [
        Config,
        InvalidInput,
        Join,
        RankLost,
        RankLeft,
        LinkLost,
        CoordinatorLost,
        Aborted,
        Mismatch,
        Timeout,
        Unsupported,
        Cancelled,
        NoRecipient,
        Overloaded,
    ];
    let states = [Joining, Newcomer, Computing, InCall, Closing, Failed, Recovering, Left, Lost];
    [
        message("kinds", kinds),
        message("elements", elements.map(|it| (it, it.to_string()))),
        message("ops", ops.map(|op| Signature { op: Some(op), ..reduce() })),
        message(
            "compressions",
            [Compression::Bf16, Compression::Int8, Compression::Int4]
                .map(|it| Signature { compression: Some(it), ..reduce() })
                .map(|it| (it, it.shape())),
        ),
        message("average", Signature { op: Some(Average), ..reduce() }),
        message(
            "algorithms",
            algorithms.map(|it| Steering::of(&crate::Config::default().algorithm(it))),
        ),
        message("errors", errors.map(|kind| Cause::from(&Error::new(kind, "")))),
        message("states", states),
    ]
}

fn control() -> Vec<String> {
    let seconds = Duration::from_secs;
    let (host, address, nearby_address) = ("h".into(), "a".into(), Some("n".into()));
    let cores = super::control::Cores { machine: 2, allowed: vec![3], cgroup: 4, quota: 5 };
    let (asked_for, stay) =
        (Some(7), Some(Stay { member: member(), serial: 8, earlier_size: Some(9) }));
    let contact =
        Contact { host, host_id: 1, process: 2, address, nearby_address, asked_for, stay };
    let (lineage, origin) = (Lineage { root: 3, epoch: 4 }, Origin { rank: 5, finished: 6 });
    let application = Application {
        world_size: Some(8),
        contact: contact.clone(),
        cores,
        steering: Steering::of(&Config::default().checksum(true)),
        liveness_timeout: seconds(9),
        call_timeout: seconds(10),
        recovery_timeout: seconds(11),
        min_ranks: Some(12),
        may_listen_widely: true,
        past: Some(Past {
            job: 13,
            lineage,
            size: 14,
            origin,
            admits: true,
            unreachable: vec![15],
            host: Some(16),
            voted_epoch: 17,
        }),
    };
    let report = Report {
        group: 1,
        started: 2,
        finished: 3,
        overran: true,
        unconfirmed: vec![(reduce(), 0)],
        sites: vec!["s".into()],
        awaited: vec![AwaitedMessage {
            wait: MessageWait { serial: 4, peer: 5, tag: 6, is_send: true },
            site: "m".into(),
            unreceived: Some((11, 12)),
            attention: Attention::Overtaken,
        }],
        has_messages: true,
        need: Need::Rank(10),
        activity: 13,
        attention: Attention::Blocked,
        progress: 7,
        is_parked: false,
        message_bytes: vec![(8, 9)],
    };
    let class = TrafficClass::Collectives;
    let stall = Stall { group: 1, class, sender: 2, received: 3, at: seconds(4) };
    let cause = Cause::from(&Error::blaming(ErrorKind::Timeout, [1], "t").with_members([member()]));
    let status = RankStatus {
        rank: Some(3),
        finished: 4,
        call: Some("c".into()),
        waited_seconds: Some(0.5),
        last_call: Some("l".into()),
        idle_seconds: Some(1.5),
        waiting_share: Some(0.25),
        ..contact.status(RankState::InCall)
    };
    let contacts = Contacts::new([(1, contact.clone())].into());
    let to = Box::new(Relocation { address: "a".into(), host: (1, contact.clone()) });
    let welcome = Welcome {
        rank: 1,
        size: 4,
        job: 2,
        lineage,
        contact: contact.into(),
        contacts: contacts.clone(),
        hosts: Hosts::new([0, 1, 0, 1]),
        without_memory: [3].into_iter().collect(),
        has_own_core: true,
        home_core: Some(3),
        origins: Origins::new([origin].into_iter()),
        host: Some(7),
        may_hand_over: true,
        founding: Founding { world_size: 8, min_ranks: Some(9), is_hosted: true, is_sole: false },
        coordinator: 10,
        monitor: Some("m".into()),
        is_traced: true,
    };
    let departure =
        Departure { rank: 1, who: "w".into(), finished: 2, message_bytes: vec![(3, 4)] };
    let up = [
        ToCoordinator::Join(Box::new(application)),
        ToCoordinator::Status,
        ToCoordinator::GiveUp,
        ToCoordinator::Heartbeat {
            probe: 1,
            reports: vec![report.clone()],
            stalls: vec![stall],
            last_call: Some(LastCall { serial: 2, text: "l".into() }),
            usage: Usage { waited: seconds(3), moved: seconds(4) },
        },
        ToCoordinator::Open { group: 1, next: vec![2, 3], fails_alone: true },
        ToCoordinator::Symptom(Symptom { group: 1, peer: 2, call: Some(3), reason: "r".into() }),
        ToCoordinator::Fail(2, cause.clone()),
        ToCoordinator::Leave { report, wait: true },
        ToCoordinator::Goodbye,
        ToCoordinator::CallTimeout(2, seconds(1)),
        ToCoordinator::Closing { group: 5, departure: departure.clone() },
        ToCoordinator::LinkLost(LostLink { ends: [1, 2], reason: "r".into() }),
        ToCoordinator::LookUp(Some(1)),
        ToCoordinator::Watch { group: 1, peer: 2 },
        ToCoordinator::Waiting,
        ToCoordinator::Accept(1),
        ToCoordinator::Moved(Move {
            address: "a".into(),
            world_size: Some(1),
            formed: Some(lineage),
            lasts: seconds(2),
        }),
        ToCoordinator::Ended { address: "a".into(), error: Some(cause.clone()) },
        ToCoordinator::Inspection(Inspection {
            is_alone: true,
            calls: 1,
            exchanges: [(2, [(3, Exchange { sent: 4, received: 5, has_unsent: true })].into())]
                .into(),
        }),
        ToCoordinator::Detach,
        ToCoordinator::Resume(Resumption { conversation: 1, serial: 2, is_known: true }),
        ToCoordinator::Inherited { offer: 1, address: Some("a".into()) },
        ToCoordinator::Attach { job: 1, rank: 2 },
    ];
    let down = [
        ToRank::Heartbeat { newcomers: 1, handled: 2 },
        ToRank::Refused(cause.clone()),
        ToRank::ListenOn([1, 2, 3, 4].into()),
        ToRank::Welcome(welcome.into()),
        ToRank::Status(Status {
            ranks: vec![status],
            failure: Some("f".into()),
            cause: Some("c".into()),
            straggler: Some(5),
            recent_seconds: Some(2.5),
        }),
        ToRank::Warning("w".into()),
        ToRank::Awaited { waiter: 5, stall },
        ToRank::Probe(1),
        ToRank::Left { group: 5, departure: departure.clone() },
        ToRank::Closed { group: 2, error: Some(cause.clone()) },
        ToRank::Failed(cause.clone()),
        ToRank::Closing { group: 5, departure },
        ToRank::Contacts(contacts),
        ToRank::Propose(Proposal {
            coordinator: 6,
            serial: 1,
            epoch: 7,
            survivors: [2, 3, 5].into_iter().collect(),
            newcomers: 4,
        }),
        ToRank::Redirect("a".into()),
        ToRank::Inspect(1),
        ToRank::Deadlock("d".into()),
        ToRank::SubGroupFailed(2, cause),
        ToRank::Inherit { offer: 1, snapshot: vec![2] },
        ToRank::Relocate { to, handled: 2 },
    ];
    let up = up.into_iter().map(|it| message("to_coordinator", it));
    let monitored = message("monitored", super::control::Monitored { job: 1, rank: 2 });
    let sequenced = [
        Sequenced::Message { number: 1, received: 2, message: ToRank::Probe(3) },
        Sequenced::End,
        Sequenced::Unknown,
    ];
    up.chain(down.map(|it| message("to_rank", it)))
        .chain([monitored, message("sequenced", sequenced)])
        .collect()
}

fn member() -> MemberId {
    MemberId::from_random([1, 2, 3, 4, 5, 6])
}

fn fleet() -> [String; 1] {
    use super::fleet::{Body, Mail, Packet, Request, ToMember, ToSequencer, Transcript};
    let (name, body) = (|| "n".to_owned(), || Body::from(vec![1]));
    let (error, transcript) =
        (Error::new(ErrorKind::Mismatch, "e"), Transcript { end: 1, names: [name()].into() });
    let request =
        Request { name: name().into(), message_type: 2, wants_answer: true, body: body() };
    let packet = Packet {
        received: 1,
        first: 2,
        mail: vec![
            Mail::Request(1, request),
            Mail::Delivered(2),
            Mail::Answer(3, Ok(body())),
            Mail::Answer(4, Err(error.clone())),
            Mail::Leaving,
            Mail::Finished,
        ],
        to_sequencer: vec![
            ToSequencer::Recap(Some(transcript.clone())),
            ToSequencer::Announce { name: name(), serial: 1, call: "c".into(), heard: 2 },
            ToSequencer::Withdraw { name: name(), serial: 1, is_timeout: true },
            ToSequencer::Retire,
        ],
        to_member: vec![
            ToMember::Recap(transcript),
            ToMember::Decide { name: name(), absent: vec![2], confirmed: 1, mismatch: Some(error) },
            ToMember::Withdrawn { name: name(), serial: 1, missing: vec![2] },
            ToMember::Regroup,
        ],
    };
    [message("packet", packet)]
}

fn traced() -> [String; 3] {
    use trace::{Call, Calls, Content, Delivery, Piece, Receipt, Reckoning, Seat};
    let cause = Cause::from(&Error::new(ErrorKind::Aborted, "a"));
    let (name, source, error) = ("n".into(), "s".into(), Some(cause.clone()));
    let labels = vec![trace::Label { name, source, group: Some((1, 2)), error }];
    let call = Call { label: 1, number: 2, start: -3, end: 4, idle: 5 };
    let calls = Content::Calls(Calls { earlier: 1, labels, ended: vec![call], open: vec![call] });
    let seat = Seat { job: 1, rank: 2, size: 3, host: Some(4), entered: 5, first_rank: 6 };
    let piece = |content| Piece { process: 1, serial: 2, seat, time: 3, shift: 4, content }.into();
    let contents = [calls, Content::Entered("e".into(), 1), Content::Failed(cause)];
    let (pieces, reckoning) = (contents.map(piece).into(), Reckoning::Measured);
    let delivery =
        Delivery { serial: 1, sender: (2, 3), now: 4, reckoning, pieces, is_leaving: true };
    let receipt = Receipt { serial: 1, now: Some(2), copies: Some(vec![piece(Content::Left)]) };
    [
        message("to_coordinator", ToCoordinator::Trace(delivery)),
        message("to_rank", ToRank::Trace(receipt)),
        message("reckonings", [Reckoning::Own, Reckoning::Unknown]),
    ]
}

/// A fingerprint comes from a type's name, which a new compiler may spell in another way.
fn values() -> [String; 3] {
    type Nested = (Vec<String>, Option<[u8; 2]>, BTreeMap<u32, Box<f64>>);
    [
        line("value", &value::encode(&(1u8, "a".to_owned())).unwrap()),
        line("value", &value::encode(&Some(None::<u8>)).unwrap()),
        message("fingerprints", [value::fingerprint::<Nested>(), value::fingerprint::<Origin>()]),
    ]
}

#[test]
fn the_bytes_are_those_of_this_wire_version() {
    let lines = [&handshake()[..], &frames(), &enums(), &control(), &fleet(), &traced(), &values()]
        .concat()
        .concat();
    assert!(lines == include_str!("golden.txt"), "they are now:\n{lines}");
}
