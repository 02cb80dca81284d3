//! What the targets share. Their bodies are in `src/actors/fuzzing`, beside the code that they test.

use std::fs;
use std::path::Path;

/// Puts valid inputs into a target's corpus, before the fuzzer reads it.
pub fn plant(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).expect("the corpus cannot be created");
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).expect("a seed cannot be written");
    }
}
