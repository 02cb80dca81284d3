#![no_main]

use allhands::fuzzing::frame::{feed, seeds};

libfuzzer_sys::fuzz_target!(init: allhands_fuzz::plant("frame", seeds()), |bytes: &[u8]| feed(bytes));
