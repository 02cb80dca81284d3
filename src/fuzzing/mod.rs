//! Feeds arbitrary bytes to everything that reads from a peer, for the targets in `fuzz/`.
//!
//! Each target gives valid inputs to start from, and a function that must neither panic nor hang.

pub mod control;
pub mod frame;
pub mod handshake;
mod script;

#[cfg(test)]
mod tests {
    use super::*;

    fn mutate(seeds: Vec<Vec<u8>>, feed: fn(&[u8])) {
        let mut rng = fastrand::Rng::with_seed(1);
        for seed in seeds.iter().cycle().take(3000) {
            let mut bytes = seed.clone();
            for _ in 0..rng.usize(..4) {
                let byte = [0, 1, 2, 0xff, rng.u8(..)][rng.usize(..5)];
                bytes[rng.usize(..seed.len())] = byte;
            }
            feed(&bytes);
        }
    }

    #[test]
    fn damaged_input_does_no_harm() {
        mutate(frame::seeds(), frame::feed);
        mutate(handshake::seeds(), handshake::feed);
        mutate(control::seeds(), control::feed);
    }
}
