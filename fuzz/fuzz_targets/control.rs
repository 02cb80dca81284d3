#![no_main]

use allhands::fuzzing::control::{feed, seeds};

libfuzzer_sys::fuzz_target!(init: allhands_fuzz::plant("control", seeds()), |bytes: &[u8]| feed(bytes));
