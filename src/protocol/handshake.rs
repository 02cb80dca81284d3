//! The handshake that opens every connection, to the coordinator or between ranks.
//!
//! 1. Both ends send a [`Greeting`]: the magic bytes, the protocol version, whether it wants TLS,
//!    and a fresh nonce. If both want TLS, it starts here.
//! 2. The dialler proves that it knows the token, with an HMAC of both nonces.
//! 3. The listener answers with its own proof, or with [`REFUSAL`]. It speaks second so that a
//!    stranger learns nothing to guess the token by.
//!
//! These steps are the same in every version. A dialler gives up as soon as it is greeted with another
//! version. A listener refuses another version only after the dialler's first message, so that only a
//! holder of the token can cause that warning in the log.
//!
//! A group without a token uses the empty token. After the handshake, a data link names its purpose in a
//! [`Hello`].

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::control::GroupId;
use crate::config::Token;

const MAGIC: &[u8; 8] = b"ALLHANDS";
/// The version of the wire format. It changes whenever ranks of two releases could misunderstand each
/// other: with the bytes of any message or header, and with the planner's choices.
const VERSION: u32 = 4;

pub(crate) type Nonce = [u8; 16];
/// The magic bytes and the version, with which every release begins.
pub(crate) type Banner = [u8; 12];
/// A flag for TLS, and a nonce.
pub(crate) type Terms = [u8; 17];
pub(crate) type Proof = [u8; 32];

/// Sent in place of the listener's proof when the dialler's is wrong.
pub(crate) const REFUSAL: Proof = [0; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Dialler,
    Listener,
}

#[derive(Clone, Copy)]
pub(crate) struct Greeting {
    pub version: u32,
    pub uses_tls: bool,
    pub nonce: Nonce,
}

impl Greeting {
    pub fn new(uses_tls: bool, nonce: Nonce) -> Self {
        Self { version: VERSION, uses_tls, nonce }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &self.version.to_le_bytes(), &[self.uses_tls.into()], &self.nonce].concat()
    }

    /// Reads the other end's answer to this greeting.
    pub fn parse_answer(self, version: u32, [uses_tls, nonce @ ..]: Terms) -> Result<Self, String> {
        let (with, without) = match (self.uses_tls, uses_tls != 0) {
            (true, false) => ("this", "the other"),
            (false, true) => ("the other", "this"),
            (uses_tls, _) => return Ok(Self { version, uses_tls, nonce }),
        };
        Err(format!(
            "{with} end uses TLS and {without} does not; set ALLHANDS_TLS_CA, ALLHANDS_TLS_CERT \
             and ALLHANDS_TLS_KEY on both"
        ))
    }
}

/// The version that a banner states.
pub(crate) fn read_banner(banner: &Banner) -> Result<u32, String> {
    let version = banner.strip_prefix(MAGIC).map(bytemuck::pod_read_unaligned).map(u32::from_le);
    version.ok_or_else(|| "the other end does not speak the allhands protocol".to_owned())
}

pub(crate) fn check_version(version: u32) -> Result<(), String> {
    match version {
        VERSION => Ok(()),
        _ => Err(format!(
            "the other end speaks protocol version {version}, and this release {VERSION}"
        )),
    }
}

/// The greetings of one connection, to which its proofs are tied.
pub(crate) struct Challenge<'a> {
    pub token: &'a Token,
    pub dialler: Greeting,
    pub listener: Greeting,
}

impl Challenge<'_> {
    pub fn prove(&self, side: Side) -> Proof {
        self.mac(side).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn verify(&self, side: Side, proof: &Proof) -> bool {
        self.mac(side).verify_slice(proof).is_ok()
    }

    fn mac(&self, side: Side) -> Hmac<Sha256> {
        Hmac::new_from_slice(self.token.0.as_bytes())
            .expect("HMAC takes a key of any length")
            .chain_update([side as u8])
            .chain_update(self.dialler.to_bytes())
            .chain_update(self.listener.to_bytes())
    }
}

/// The two kinds of traffic in a group. Each has links of its own, so that a message nobody has
/// asked for yet cannot block a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum TrafficClass {
    Collectives,
    Messages,
}

/// What a connection between ranks is for. Ranks are in the world's numbering.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub job: u64,
    pub from: usize,
    pub to: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Only asks whether the listener can be reached.
    Probe,
    Link(GroupId, TrafficClass, Role),
    /// Asks a deputy to start a coordinator.
    TakeOver,
}

/// Which of a link's connections this is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// The only one, now and later.
    Only,
    /// The first of a striped link that begins with this many.
    FirstOf(usize),
    /// One that is dialled after the first has been accepted.
    Further,
}

impl Role {
    /// The connections with which the link begins, given its first.
    pub fn count(self) -> usize {
        if let Self::FirstOf(count) = self { count } else { 1 }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Accepted,
    /// Both ends dialled at once, and the other connection is the one to use.
    Crossed,
    /// The listener is another rank or in another job.
    WrongPeer,
    /// The deputy's coordinator is at this address.
    Coordinator(String),
    /// The deputy has not lost its own, is leaving, or cannot start one.
    Declined,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_token_side_and_connection() {
        let (token, other) = (Token("a".into()), Token("b".into()));
        let challenge = |token, nonce| Challenge {
            token,
            dialler: Greeting::new(false, [1; 16]),
            listener: Greeting::new(false, [nonce; 16]),
        };
        let proof = challenge(&token, 2).prove(Side::Dialler);
        assert!(challenge(&token, 2).verify(Side::Dialler, &proof));
        assert!(!challenge(&token, 2).verify(Side::Listener, &proof));
        assert!(!challenge(&token, 3).verify(Side::Dialler, &proof));
        assert!(!challenge(&other, 2).verify(Side::Dialler, &proof));
    }

    #[test]
    fn other_protocols_and_versions_are_told_apart() {
        assert!(read_banner(b"GET /healthz").unwrap_err().contains("not speak"));
        let error = read_banner(b"ALLHANDS\x01\0\0\0").and_then(check_version).unwrap_err();
        assert!(error.ends_with("version 1, and this release 4"), "{error}");
    }
}
