//! Groups whose ranks are threads of this process, in memory and over real sockets.

mod averages;
mod binding;
mod checkpoints;
mod collectives;
mod compression;
mod fleet;
mod gradients;
mod handles;
mod huge;
mod joining;
mod leaving;
mod messages;
mod mismatches;
mod progress;
mod regrouping;
mod sampler;
mod services;
mod short_path;
mod stats;
mod sub_groups;
mod support;
mod training;
mod wildcards;
