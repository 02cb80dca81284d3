//! Fuzzes the first bytes of a connection, as either end reads them.

use std::sync::LazyLock;

use futures::FutureExt;

use super::script::Script;
use crate::config::Config;
use crate::net::Environment;
use crate::net::credentials::Credentials;
use crate::net::framing::read_first_message;
use crate::protocol::control::ToCoordinator;
use crate::protocol::envelope;
use crate::protocol::handshake::{Greeting, Hello, Purpose, Role, Side, TrafficClass};

/// A greeting, a wrong proof and a first message.
pub fn seeds() -> Vec<Vec<u8>> {
    let hello = Hello {
        job: 1,
        from: 0,
        to: 1,
        purpose: Purpose::Link(0, TrafficClass::Messages, Role::FirstOf(2)),
    };
    let greeting = Greeting::new(false, [1; 16]).to_bytes();
    let message = envelope::seal(&hello).expect("a hello can be encoded");
    vec![[&greeting, &[2; 32][..], &message].concat(), message]
}

/// Checks that the bytes never pass the handshake, since they were fixed before our nonce was
/// drawn.
pub fn feed(bytes: &[u8]) {
    static ENV: LazyLock<Environment> = LazyLock::new(Environment::in_memory);
    let credentials =
        Credentials::load(&Config::default().token("secret")).expect("no file is read");
    for side in [Side::Dialler, Side::Listener] {
        let handshake = async {
            let mut stream = Script::new(bytes, 7).into_stream();
            let greetings = credentials.greet(&mut stream, side, &ENV).await?;
            credentials.authenticate(stream, (side == Side::Dialler).then_some(""), greetings).await
        };
        assert!(handshake.now_or_never().expect("the handshake hangs").is_err(), "it got in");
    }
    // A peer that has the token could send these bytes as its first message.
    let hello = read_first_message::<Hello>(&mut Script::new(bytes, 7)).now_or_never();
    let join = read_first_message::<ToCoordinator>(&mut Script::new(bytes, 7)).now_or_never();
    assert!(hello.is_some() && join.is_some(), "reading a message hangs");
}
