//! Notices a fault that comes back in every group, such as a step that outlasts the call timeout.

/// How many recoveries in a row may neither lose a rank nor lead to a new step.
const MOST_FRUITLESS: u32 = 10;

#[derive(Default)]
pub(super) struct Setbacks {
    /// The step and the group's size at the last failure.
    last: (u64, usize),
    fruitless: u32,
}

impl Setbacks {
    /// Notes a failure, and says whether to give up.
    pub fn are_too_many(&mut self, step: u64, world_size: usize) -> bool {
        let (last_step, last_size) = std::mem::replace(&mut self.last, (step, world_size));
        let has_changed = step > last_step || world_size < last_size;
        self.fruitless = if has_changed { 1 } else { self.fruitless + 1 };
        self.fruitless > MOST_FRUITLESS
    }
}
