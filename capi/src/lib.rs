//! The C interface. cbindgen makes `allhands.h` of the public items and their comments.
//!
//! Every exported function relies on one promise of its caller: a pointer is null, or valid for what
//! the header says of it. They only pass that promise on, so they have no `unsafe` blocks. All else is
//! checked, and `memory` alone makes slices.
#![allow(non_camel_case_types, unsafe_op_in_unsafe_fn)]

mod collectives;
mod comm;
mod error;
mod group;
mod memory;
mod messages;
mod process;
mod types;
