//! Whole programs: their lifetimes, their joins, and what ends a run early.

mod halts;
mod joins;
mod lifetimes;
mod logs;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
