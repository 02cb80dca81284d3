//! Wraps loom's primitives in the interfaces that our code uses, so that loom's models can check that code.

use std::sync::atomic::Ordering;

use loom::sync::atomic::fence;

/// Loom takes a `SeqCst` access for an acquire or a release, so the fences put back what is missing.
fn order(ordering: Ordering) -> Ordering {
    if ordering == Ordering::SeqCst {
        fence(ordering);
    }
    ordering
}

#[derive(Default)]
pub(crate) struct AtomicU64(loom::sync::atomic::AtomicU64);

impl AtomicU64 {
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(ordering)
    }

    pub fn store(&self, value: u64, ordering: Ordering) {
        // Loom can misplace a plain store among another thread's, but never a swap.
        self.swap(value, ordering);
    }

    pub fn fetch_add(&self, amount: u64, ordering: Ordering) -> u64 {
        let old = self.0.fetch_add(amount, ordering);
        order(ordering);
        old
    }

    pub fn fetch_sub(&self, amount: u64, ordering: Ordering) -> u64 {
        self.fetch_add(amount.wrapping_neg(), ordering)
    }

    pub fn swap(&self, value: u64, ordering: Ordering) -> u64 {
        let old = self.0.swap(value, ordering);
        order(ordering);
        old
    }
}

#[derive(Default)]
pub(crate) struct AtomicBool(AtomicU64);

impl AtomicBool {
    pub fn load(&self, ordering: Ordering) -> bool {
        self.0.load(ordering) != 0
    }

    pub fn store(&self, value: bool, ordering: Ordering) {
        self.0.store(value.into(), ordering);
    }
}

#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub fn try_lock(&self) -> Option<loom::sync::MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

/// Runs `model` in every order with up to this many preemptions. A sleeper that nobody wakes fails it.
pub(crate) fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}
