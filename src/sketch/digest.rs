//! The kinds of column, and what is kept of each kind.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::summary::{Summary, Tolerance};

/// Codes must be below this limit, since an `f32` cannot hold every whole number above it.
pub(super) const CATEGORY_LIMIT: u32 = 1 << 24;

/// What the values of a column mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ColumnKind {
    /// Finite numbers.
    Numeric,
    /// Codes of categories: whole numbers from 0 to 2^24 - 1. Each gets a bin.
    Categorical,
    /// Points in time, as seconds since 1970 in UTC. They are cut like numbers.
    Time,
    /// Lengths of time in seconds. They are cut like numbers.
    Duration,
}

/// A column's kind. Unlike [`ColumnKind`], it says whether categories came as codes or as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Content {
    #[strum(to_string = "numeric values")]
    Numbers,
    Times,
    Durations,
    #[strum(to_string = "categorical codes")]
    Codes,
    #[strum(to_string = "text")]
    Labels,
}

impl Content {
    pub fn kind(self) -> ColumnKind {
        match self {
            Self::Numbers => ColumnKind::Numeric,
            Self::Times => ColumnKind::Time,
            Self::Durations => ColumnKind::Duration,
            Self::Codes | Self::Labels => ColumnKind::Categorical,
        }
    }
}

impl From<ColumnKind> for Content {
    fn from(kind: ColumnKind) -> Self {
        match kind {
            ColumnKind::Numeric => Self::Numbers,
            ColumnKind::Categorical => Self::Codes,
            ColumnKind::Time => Self::Times,
            ColumnKind::Duration => Self::Durations,
        }
    }
}

/// Everything about one column that its cuts depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
// The variant is tested for each value. A separate tag is quicker to test than a tag packed into a field.
#[repr(u8)]
pub(super) enum Digest {
    Numbers {
        content: Content,
        summary: Summary,
        /// Whether there was a value that no `f32` holds exactly. Times and durations are always
        /// wide: an `f32` holds every midnight, but not the second before it.
        is_wide: bool,
    },
    Codes {
        /// One more than the largest code.
        count: u32,
    },
    Labels(BTreeSet<String>),
}

impl Digest {
    pub fn new(content: Content) -> Self {
        match content {
            Content::Codes => Self::Codes { count: 0 },
            Content::Labels => Self::Labels(BTreeSet::new()),
            _ => {
                let is_wide = content != Content::Numbers;
                Self::Numbers { content, summary: Summary::default(), is_wide }
            }
        }
    }

    pub fn content(&self) -> Content {
        match self {
            Self::Numbers { content, .. } => *content,
            Self::Codes { .. } => Content::Codes,
            Self::Labels(_) => Content::Labels,
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Numbers { summary, .. } => summary.values().len() == 0,
            Self::Codes { count } => *count == 0,
            Self::Labels(labels) => labels.is_empty(),
        }
    }

    pub fn is_valid(&self) -> bool {
        match self {
            Self::Numbers { content, summary, is_wide } => {
                content.kind() != ColumnKind::Categorical
                    && summary.is_valid()
                    && (*is_wide || summary.values().all(|value| f64::from(value as f32) == value))
            }
            Self::Codes { count } => *count <= CATEGORY_LIMIT,
            Self::Labels(labels) => labels.len() <= CATEGORY_LIMIT as usize,
        }
    }

    /// Merges `other` into this digest. Both must have the same content.
    pub fn absorb(&mut self, other: &Self, tolerance: Tolerance) {
        match (self, other) {
            (
                Self::Numbers { summary, is_wide, .. },
                Self::Numbers { summary: theirs, is_wide: is_theirs_wide, .. },
            ) => {
                *summary = summary.merge(theirs, tolerance);
                *is_wide |= is_theirs_wide;
            }
            (Self::Codes { count }, Self::Codes { count: theirs }) => *count = *theirs.max(count),
            (Self::Labels(ours), Self::Labels(theirs)) => ours.extend(theirs.iter().cloned()),
            _ => debug_assert!(false, "contents are compared before any merge"),
        }
    }
}
