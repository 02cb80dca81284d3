//! A record of what a job's processes did, which can be written as a web page or as a Chrome trace.
//!
//! The record is plain data. It knows nothing of who fills it, or of whether its times are virtual.

mod chrome;
mod html;
mod record;
mod story;

use std::path::Path;

pub(crate) use record::{
    Call, Condition, Ending, FaultSpan, Group, Lane, Latest, Mark, Membership, Milestone, Timeline,
    Wait,
};

/// Whether a file of this name is to hold the web page, as opposed to a Chrome trace.
pub(crate) fn names_a_page(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["html", "htm"].iter().any(|it| extension.eq_ignore_ascii_case(it))
}
