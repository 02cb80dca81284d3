#![no_main]

use allhands::fuzzing::handshake::{feed, seeds};

libfuzzer_sys::fuzz_target!(init: allhands_fuzz::plant("handshake", seeds()), |bytes: &[u8]| feed(bytes));
