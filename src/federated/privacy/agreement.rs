//! The first round of a group, in which each pair of parties agrees on a secret.
//!
//! Each party makes a key for this group alone, and sends the public half to all the others in its
//! *hello*. With TLS it signs that key, its rank, its `min_ranks` and the group's members with its certificate's key.
//! The *roster* is the members and all their public keys. Its hash goes into every secret, so parties
//! that were shown different rosters cannot open each other's messages.

use prost::Message;
use ring::digest::{Context, SHA256};
use ring::hkdf::{HKDF_SHA256, Salt};
use tokio_rustls::rustls::pki_types::CertificateDer;
use x25519_dalek::{PublicKey, StaticSecret};

use super::keys::{Keys, random_key};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::grpc::membership::{Hello, Placement};
use crate::transport::tls::{Signed, Signer, depends_on, named_rank};

/// The version of all that parties send each other sealed, including how sums are encoded and divided.
const VERSION: u32 = 1;
/// Keeps these signatures apart from anything else that a certificate's key signs.
const LABEL: &[u8] = b"allhands federated hello\0";

/// What a party's hello says.
struct Entry {
    key: PublicKey,
    min_ranks: u32,
}

pub(in crate::federated) struct Agreement<'a> {
    rank: usize,
    min_ranks: u32,
    group: &'a Placement,
    secret: StaticSecret,
    signer: Option<&'a Signer>,
}

impl<'a> Agreement<'a> {
    /// `group` must list every member.
    pub fn new(
        rank: usize,
        min_ranks: usize,
        group: &'a Placement,
        signer: Option<&'a Signer>,
    ) -> Self {
        Self { rank, min_ranks: min_ranks as u32, group, secret: random_key().into(), signer }
    }

    fn own_entry(&self) -> Entry {
        Entry { key: PublicKey::from(&self.secret), min_ranks: self.min_ranks }
    }

    pub fn hello(&self) -> Result<Vec<u8>> {
        let entry = self.own_entry();
        let mut hello = Hello {
            version: VERSION,
            public_key: entry.key.as_bytes().to_vec().into(),
            min_ranks: entry.min_ranks,
            ..Hello::default()
        };
        if let Some(signer) = self.signer {
            let signed = signer.sign(&self.statement(self.rank, &entry)).map_err(|why| {
                Error::new(
                    ErrorKind::Config,
                    format!("federated_client_key_path cannot sign: {why}"),
                )
            })?;
            hello.certificates = signed.chain.iter().map(|it| it.to_vec().into()).collect();
            (hello.scheme, hello.signature) = (signed.scheme.into(), signed.signature.into());
        }
        Ok(hello.encode_to_vec())
    }

    /// Checks the hellos, which are in rank order, and makes the keys. Our own hello is not looked at.
    /// `hub` is the certificate that the hub has shown. This also returns the highest `min_ranks`.
    pub fn finish<'h>(
        &self,
        hellos: impl Iterator<Item = &'h [u8]>,
        hub: Option<&CertificateDer<'_>>,
    ) -> Result<(Keys, usize)> {
        let refuse = |rank: usize, why: &str| {
            let text = format!("the key of rank {rank} cannot be trusted: {why}");
            Error::blaming(ErrorKind::Join, [rank], text)
        };
        let entry_of = |(rank, hello)| match rank == self.rank {
            true => Ok(self.own_entry()),
            false => self.check(rank, hello, hub).map_err(|why| refuse(rank, &why)),
        };
        let entries: Vec<Entry> = hellos.enumerate().map(entry_of).collect::<Result<_>>()?;
        let mut roster = Context::new(&SHA256);
        entries.iter().enumerate().for_each(|(rank, it)| roster.update(&self.statement(rank, it)));
        let salt = Salt::new(HKDF_SHA256, roster.finish().as_ref());
        let secret_with = |(rank, key)| match self.secret.diffie_hellman(key) {
            secret if secret.was_contributory() => Ok(salt.extract(secret.as_bytes())),
            _ => Err(refuse(rank, "it would give a secret that anyone can work out")),
        };
        let secrets =
            entries.iter().map(|it| &it.key).enumerate().map(secret_with).collect::<Result<_>>()?;
        let min_ranks = entries.iter().map(|it| it.min_ranks as usize).max().unwrap_or(0);
        Ok((Keys::new(self.rank, secrets), min_ranks))
    }

    /// What the party with this rank signs.
    fn statement(&self, rank: usize, Entry { key, min_ranks }: &Entry) -> Vec<u8> {
        let Placement { parties, survivors, .. } = self.group;
        let counts = [VERSION as usize, rank, *min_ranks as usize, parties.len(), survivors.len()]
            .map(|it| it as u64);
        let parties = parties.iter().map(|&party| party.into());
        let survivors = survivors.iter().flat_map(|it| [it.earlier_rank.into(), it.finished]);
        let numbers = counts.into_iter().chain(parties).chain(survivors).flat_map(u64::to_le_bytes);
        LABEL.iter().chain(key.as_bytes()).copied().chain(numbers).collect()
    }

    /// Reads another party's hello. In the error, "it" is that party.
    fn check(
        &self,
        rank: usize,
        hello: &[u8],
        hub: Option<&CertificateDer<'_>>,
    ) -> Result<Entry, String> {
        let hello = Hello::decode(hello).map_err(|_| "its hello is damaged")?;
        if hello.version != VERSION {
            let theirs = hello.version;
            return Err(format!(
                "it speaks version {theirs} of the protocol, and we speak {VERSION}"
            ));
        }
        let key =
            <[u8; 32]>::try_from(&hello.public_key[..]).map_err(|_| "its key is damaged")?.into();
        let entry = Entry { key, min_ranks: hello.min_ranks };
        let Some(signer) = self.signer else { return Ok(entry) };
        let signed = Signed {
            chain: hello.certificates.iter().map(|it| it.to_vec().into()).collect(),
            scheme: hello.scheme as u16,
            signature: hello.signature.into(),
        };
        const HINT: &str = "The setting federated_party_ca_path says whom to trust as a party";
        signer
            .verify(&self.statement(rank, &entry), &signed)
            .map_err(|why| format!("{why}. {HINT}"))?;
        // The hub's own certificate may be from the parties' CA, and be valid for a client too.
        if hub.is_some_and(|hub| signed.chain.iter().any(|it| depends_on(it, hub))) {
            return Err(format!("its certificate is the hub's, or the hub has signed it. {HINT}"));
        }
        let party = self.group.parties[rank] as usize;
        match (named_rank(&signed.chain[0]), named_rank(&signer.chain[0])) {
            (Some(named), _) if named != party => {
                Err(format!("a certificate for rank {named} cannot act as rank {party}"))
            }
            (None, Some(_)) => Err("its certificate names no rank, although ours does".to_owned()),
            _ => Ok(entry),
        }
    }
}
