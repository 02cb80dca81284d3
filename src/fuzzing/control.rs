//! Fuzzes control messages. They are decoded, and then handled by a coordinator that has a group of three.
//!
//! The input is a series of steps, each a connection, a length and that many bytes.

use std::time::Duration;

use crate::actors::coordinator::output::Output;
use crate::actors::coordinator::registry::Registry;
use crate::actors::coordinator::terms::Terms;
use crate::config::Config;
use crate::error::{Error, ErrorKind};
use crate::protocol::codec;
use crate::protocol::collective::Kind;
use crate::protocol::control::*;
use crate::protocol::envelope;
use crate::protocol::handshake::TrafficClass;
use crate::protocol::signature::{Signature, mix};
use crate::reduce::ElementType;

const SIZE: usize = 3;
const STEP: Duration = Duration::from_millis(300);

fn application(process: u32, past: Option<Past>) -> ToCoordinator {
    ToCoordinator::Join(Box::new(Application {
        world_size: None,
        contact: Contact {
            host: "host".into(),
            process,
            address: "here".into(),
            ..Contact::default()
        },
        cores: Cores::default(),
        steering: Steering::of(&Config::default()),
        liveness_timeout: 20 * STEP,
        call_timeout: 4 * STEP,
        recovery_timeout: 4 * STEP,
        min_ranks: None,
        may_listen_widely: false,
        past,
    }))
}

/// Each kind of message, from each of the connections in turn.
pub fn seeds() -> Vec<Vec<u8>> {
    let report = |kind| Report {
        started: 2,
        finished: 1,
        unconfirmed: vec![(Signature::new(kind, ElementType::U8, 1), 0)],
        sites: vec!["a:1".into()],
        awaited: vec![AwaitedMessage {
            wait: MessageWait { serial: 0, peer: 1, tag: 0, is_send: false },
            site: "a:2".into(),
            unreceived: None,
            attention: Attention::Blocked,
        }],
        ..Report::default()
    };
    let stall =
        Stall { group: WORLD, class: TrafficClass::Collectives, sender: 1, received: 0, at: STEP };
    let heartbeat = |kind| ToCoordinator::Heartbeat {
        probe: 1,
        reports: vec![report(kind)],
        stalls: vec![stall],
        last_call: None,
        usage: Usage { waited: STEP, moved: STEP },
    };
    let (job, origin) = (mix(0, 1), Origin { rank: 0, finished: 1 });
    let lineage = Lineage { root: job, epoch: 0 };
    let past = Past {
        job,
        lineage,
        size: SIZE,
        origin,
        admits: true,
        unreachable: vec![1],
        host: Some(2),
        voted_epoch: 0,
    };
    let messages = [
        heartbeat(Kind::Barrier),
        ToCoordinator::Open { group: 1, next: vec![1], fails_alone: false },
        ToCoordinator::Open { group: 2, next: vec![1], fails_alone: true },
        ToCoordinator::Watch { group: 1, peer: 2 },
        ToCoordinator::LookUp(Some(1)),
        ToCoordinator::Symptom(Symptom {
            group: WORLD,
            peer: 1,
            call: Some(1),
            reason: "x".into(),
        }),
        heartbeat(Kind::Broadcast),
        ToCoordinator::Status,
        application(7, Some(past)),
        ToCoordinator::Waiting,
        ToCoordinator::Accept(1),
        ToCoordinator::Leave { report: report(Kind::Barrier), wait: true },
        ToCoordinator::Fail(2, (&Error::blaming(ErrorKind::Aborted, [1], "x")).into()),
        ToCoordinator::Closing {
            group: WORLD,
            departure: Departure {
                rank: 0,
                who: "x".into(),
                finished: 1,
                message_bytes: vec![(1, 48)],
            },
        },
        ToCoordinator::Attach { job, rank: 1 },
        ToCoordinator::Inherited { offer: 1, address: Some("x".into()) },
        ToCoordinator::Detach,
        ToCoordinator::Goodbye,
        application(8, None),
        ToCoordinator::GiveUp,
        ToCoordinator::LinkLost(LostLink { ends: [0, 1], reason: "x".into() }),
        ToCoordinator::Moved(Move {
            address: "x".into(),
            world_size: Some(SIZE),
            formed: Some(Lineage { epoch: 1, ..lineage }),
            lasts: STEP,
        }),
        ToCoordinator::Ended { address: "x".into(), error: None },
    ];
    let seed = |connections: u8| {
        let steps =
            messages.iter().zip((0..connections).cycle()).flat_map(|(message, connection)| {
                let mut body = Vec::new();
                codec::encode(message, &mut body).expect("a message can be encoded");
                [vec![connection, u8::try_from(body.len()).expect("seeds are short")], body]
                    .concat()
            });
        steps.collect()
    };
    (1..8).map(seed).collect()
}

/// Whatever the coordinator hears, it answers with messages that a rank can read.
pub fn feed(mut bytes: &[u8]) {
    let founding = Founding { world_size: SIZE, min_ranks: Some(1), ..Founding::default() };
    let terms = Terms { founding, recovery_timeout: STEP, ..Terms::default() };
    let (mut registry, mut now) = (Registry::new(terms), Duration::ZERO);
    (0..SIZE as u32).for_each(|id| registry.handle(id.into(), application(id, None), now));
    loop {
        for output in registry.poll(now) {
            if let Output::Send(_, message) = output {
                let sealed = envelope::seal(&message).expect("an answer cannot be encoded");
                let body = &sealed[size_of::<envelope::Prefix>()..];
                codec::decode::<ToRank, MAX_MESSAGE_BYTES>(body).expect("an answer is unreadable");
            }
        }
        let [connection, len, rest @ ..] = bytes else { return };
        let (body, rest) = rest.split_at(rest.len().min(usize::from(*len)));
        let connection = u64::from(connection % 8);
        bytes = rest;
        drop(codec::decode::<ToRank, MAX_FIRST_MESSAGE_BYTES>(body));
        match codec::decode::<ToCoordinator, MAX_FIRST_MESSAGE_BYTES>(body) {
            Ok(message) => registry.handle(connection, message, now),
            Err(why) => registry.disconnected(connection, &std::io::Error::other(why), now),
        }
        now += STEP;
        registry.tick(now);
    }
}
