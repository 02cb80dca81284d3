//! The line of the caller's source that made a call.

use std::fmt;
use std::panic::Location;

/// A line of a program that calls through a binding, as in `train.py:20`.
#[derive(Debug)]
pub struct ForeignLine(pub &'static str);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    pub location: &'static Location<'static>,
    /// If this is set, it is shown in place of `location`, which is then a line of the binding's own
    /// code.
    pub foreign: Option<&'static ForeignLine>,
}

impl Site {
    /// A key that is quick to compare. Two sites with the same key display the same text.
    pub fn key(self) -> (usize, Option<usize>) {
        let foreign = self.foreign.map(|line| std::ptr::from_ref(line).addr());
        (std::ptr::from_ref(self.location).addr(), foreign)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.foreign {
            Some(line) => f.write_str(line.0),
            None => write!(f, "{}:{}", self.location.file(), self.location.line()),
        }
    }
}
