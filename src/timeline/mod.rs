//! A record of what a job's processes did, which can be written as a web page or as a Chrome trace.
//!
//! The record is plain data. It knows nothing of who fills it, or of whether its times are virtual.

mod chrome;
mod html;
mod record;
mod story;

pub(crate) use record::{
    Call, Condition, Ending, FaultSpan, Group, Lane, Mark, Membership, Milestone, Timeline,
};
