//! The C interface. cbindgen generates `allhands.h` from the public items and their doc comments.
//!
//! Every exported function relies on one promise of its caller: a pointer is null, or is valid for what
//! the header says of it. The functions only pass that promise on, so they have no `unsafe` blocks. All
//! other arguments are checked, and only the `memory` module makes slices from pointers.
#![allow(non_camel_case_types, unsafe_op_in_unsafe_fn)]

mod arguments;
mod collectives;
mod comm;
mod error;
mod group;
mod memory;
mod messages;
mod nonblocking;
mod plan;
mod process;
mod requests;
mod status;
mod types;
