//! A small neural network that reads handwritten digits, and its data.

use std::array::from_fn;

const PIXELS: usize = 64;
const HIDDEN: usize = 64;
const DIGITS: usize = 10;
/// Each unit has a weight for every input, and then a bias.
const HIDDEN_WEIGHTS: usize = HIDDEN * (PIXELS + 1);
pub const WEIGHTS: usize = HIDDEN_WEIGHTS + DIGITS * (HIDDEN + 1);

pub struct Image {
    pixels: [f32; PIXELS],
    digit: usize,
}

/// The images to train on, and every fifth one held out.
pub fn load() -> (Vec<Image>, Vec<Image>) {
    let (mut training, mut held_out) = (Vec::new(), Vec::new());
    for (row, line) in include_str!("../data/digits.csv").lines().skip(1).enumerate() {
        let cells: Vec<u8> = line.split(',').map(|cell| cell.parse().expect("a number")).collect();
        let image =
            Image { pixels: from_fn(|i| f32::from(cells[i]) / 16.0), digit: cells[PIXELS].into() };
        if row % 5 == 0 { held_out.push(image) } else { training.push(image) }
    }
    (training, held_out)
}

pub fn random_weights(seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..WEIGHTS).map(|_| (rng.f32() - 0.5) * 0.4).collect()
}

/// Adds the gradient of the cross-entropy loss on one image to `gradient`, and returns that loss.
pub fn backpropagate(weights: &[f32], image: &Image, gradient: &mut [f32]) -> f32 {
    let (hidden, mut error) = forward(weights, image);
    let loss = -error[image.digit].ln();
    error[image.digit] -= 1.0;
    let hidden_error: [f32; HIDDEN] = from_fn(|unit| {
        let outgoing = weights[HIDDEN_WEIGHTS + unit..].iter().step_by(HIDDEN + 1);
        outgoing.zip(error).map(|(w, e)| w * e).sum::<f32>() * (1.0 - hidden[unit].powi(2))
    });
    let (first, second) = gradient.split_at_mut(HIDDEN_WEIGHTS);
    add_layer_gradient(first, &image.pixels, &hidden_error);
    add_layer_gradient(second, &hidden, &error);
    loss
}

/// The share of `images` that the network reads correctly.
pub fn accuracy(weights: &[f32], images: &[Image]) -> f32 {
    let is_correct = |image: &&Image| {
        let (_, chances) = forward(weights, image);
        chances.iter().all(|&chance| chance <= chances[image.digit])
    };
    images.iter().filter(is_correct).count() as f32 / images.len() as f32
}

/// The hidden layer, and the chance of each digit.
fn forward(weights: &[f32], image: &Image) -> ([f32; HIDDEN], [f32; DIGITS]) {
    let hidden = layer::<HIDDEN>(weights, &image.pixels).map(f32::tanh);
    let scores = layer::<DIGITS>(&weights[HIDDEN_WEIGHTS..], &hidden);
    let best = scores.into_iter().fold(f32::MIN, f32::max);
    let odds = scores.map(|score| (score - best).exp());
    let total: f32 = odds.iter().sum();
    (hidden, odds.map(|odds| odds / total))
}

fn layer<const UNITS: usize>(weights: &[f32], inputs: &[f32]) -> [f32; UNITS] {
    from_fn(|unit| {
        let row = &weights[unit * (inputs.len() + 1)..];
        row.iter().zip(inputs).map(|(w, x)| w * x).sum::<f32>() + row[inputs.len()]
    })
}

fn add_layer_gradient(gradient: &mut [f32], inputs: &[f32], errors: &[f32]) {
    for (row, error) in gradient.chunks_mut(inputs.len() + 1).zip(errors) {
        row.iter_mut().zip(inputs).for_each(|(g, x)| *g += error * x);
        row[inputs.len()] += error;
    }
}
