//! Ways to build an algorithm, from rounds of steps or from other algorithms.

use super::Algorithm;
use super::step::{Round, Step};

pub(super) type Boxed = Box<dyn Algorithm>;

/// One algorithm after another, each made only when its turn comes. Their transfers still overlap
/// where they touch different bytes.
pub(super) fn sequence(
    algorithms: impl IntoIterator<Item = Boxed, IntoIter: Send + 'static>,
) -> Boxed {
    Box::new(Sequence { current: None, rest: algorithms.into_iter() })
}

/// A single round, followed by the algorithm that it returns, if any.
pub(super) fn once(list: impl FnOnce(&mut Round<'_>) -> Option<Boxed> + Send + 'static) -> Boxed {
    Box::new(Once { list: Some(list), then: None })
}

/// One round for each of the `items`. `list` lists the steps of a round only when its turn comes, so a
/// long call never holds all its steps at once.
pub(super) fn rounds<T>(
    items: impl Iterator<Item = T> + Send + 'static,
    list: impl Fn(&mut Round<'_>, T) + Send + 'static,
) -> Boxed {
    Box::new(Rounds { items, list })
}

/// Steps that have been listed already.
pub(crate) fn replay(steps: Vec<Step>) -> Boxed {
    once(|round| {
        round.steps.extend(steps);
        None
    })
}

/// Runs `first` to its end, and then the steps that `next` lists. `next` can read the sizes that `first`
/// received.
pub(super) fn after(
    first: Boxed,
    next: impl FnOnce(&mut Round<'_>) -> Option<Boxed> + Send + 'static,
) -> Boxed {
    let wait = once(|round| {
        round.wait();
        Some(once(next))
    });
    sequence([first, wait])
}

struct Sequence<I> {
    current: Option<Boxed>,
    rest: I,
}

impl<I: Iterator<Item = Boxed> + Send> Algorithm for Sequence<I> {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        while !self.current.as_mut().is_some_and(|current| current.advance(round)) {
            self.current = self.rest.next();
            if self.current.is_none() {
                return false;
            }
        }
        true
    }
}

struct Rounds<I, F> {
    items: I,
    list: F,
}

impl<I: Iterator + Send, F: Fn(&mut Round<'_>, I::Item) + Send> Algorithm for Rounds<I, F> {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        let Some(item) = self.items.next() else { return false };
        (self.list)(round, item);
        true
    }
}

struct Once<F> {
    list: Option<F>,
    then: Option<Boxed>,
}

impl<F: FnOnce(&mut Round<'_>) -> Option<Boxed> + Send> Algorithm for Once<F> {
    fn advance(&mut self, round: &mut Round<'_>) -> bool {
        let Some(list) = self.list.take() else {
            return self.then.as_mut().is_some_and(|then| then.advance(round));
        };
        self.then = list(round);
        true
    }
}
