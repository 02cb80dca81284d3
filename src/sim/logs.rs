//! Adds the rank and the virtual time to every `tracing` event of a run.
//!
//! A span around each poll would not do. A filter can turn it off, and a span that the program opens inside
//! it would keep showing the time at which it was opened. So the run has a subscriber of its own, which adds
//! two fields to each event and passes everything on.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::LazyLock;

use parking_lot::Mutex;
use tracing::dispatcher::{self, DefaultGuard};
use tracing::field::{Field, FieldSet, Value, Visit, display};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::{Interest, NoSubscriber};
use tracing::{Dispatch, Event, Metadata, Subscriber};
use tracing_core::callsite::Identifier;
use tracing_core::span::Current;

use super::COORDINATOR;
use super::halt::{NOW, RUNNING};

const ADDED_FIELDS: [&str; 2] = ["sim.rank", "sim.time"];

/// Stamps this thread's events until the result is dropped, if anybody listens to them.
pub(super) fn stamp() -> Option<DefaultGuard> {
    let inner = dispatcher::get_default(Dispatch::clone);
    if inner.is::<NoSubscriber>() {
        return None;
    }
    Some(dispatcher::set_default(&Dispatch::new(Stamper { inner, level: LevelFilter::current() })))
}

struct Stamper {
    inner: Dispatch,
    level: LevelFilter,
}

/// The same description of an event, with the added fields. `tracing` wants it to live for ever, so one
/// is made for each place in the source that logs.
fn with_added_fields(plain: &'static Metadata<'static>) -> &'static Metadata<'static> {
    static MADE: LazyLock<Mutex<HashMap<Identifier, &Metadata<'_>>>> =
        LazyLock::new(Mutex::default);
    MADE.lock().entry(plain.callsite()).or_insert_with(|| {
        let names = plain.fields().iter().map(|field| field.name()).chain(ADDED_FIELDS);
        Box::leak(Box::new(Metadata::new(
            plain.name(),
            plain.target(),
            *plain.level(),
            plain.file(),
            plain.line(),
            plain.module_path(),
            FieldSet::new(Vec::from_iter(names).leak(), plain.callsite()),
            tracing::metadata::Kind::EVENT,
        )))
    })
}

/// Copies of an event's values, by the index of their fields.
struct Values(Vec<Option<Box<dyn Value>>>);

macro_rules! copy_values {
    ($($method:ident($type:ty),)*) => {$(
        fn $method(&mut self, field: &Field, value: $type) {
            self.0[field.index()] = Some(Box::new(value.to_owned()));
        }
    )*};
}

impl Visit for Values {
    copy_values! {
        record_f64(f64),
        record_i64(i64),
        record_u64(u64),
        record_bool(bool),
        record_str(&str),
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0[field.index()] = Some(Box::new(display(format!("{value:?}"))));
    }
}

impl Subscriber for Stamper {
    fn event(&self, event: &Event<'_>) {
        let Some(node) = RUNNING.get() else { return self.inner.event(event) };
        let mut values = Values(event.fields().map(|_| None).collect());
        event.record(&mut values);
        let rank: &dyn Value = if node == COORDINATOR { &display("coordinator") } else { &node };
        let time = tracing::field::debug(NOW.get());
        let own = values.0.iter().map(Option::as_deref);
        let values = Vec::from_iter(own.chain([Some(rank), Some(&time as _)]));
        let metadata = with_added_fields(event.metadata());
        let values = metadata.fields().value_set_all(&values);
        self.inner.event(&match event.is_contextual() {
            true => Event::new(metadata, &values),
            false => Event::new_child_of(event.parent().cloned(), metadata, &values),
        });
    }

    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.inner.register_callsite(metadata)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.inner.enabled(metadata)
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.inner.new_span(span)
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        self.inner.record(span, values);
    }

    fn record_follows_from(&self, span: &Id, follows: &Id) {
        self.inner.record_follows_from(span, follows);
    }

    fn enter(&self, span: &Id) {
        self.inner.enter(span);
    }

    fn exit(&self, span: &Id) {
        self.inner.exit(span);
    }

    fn clone_span(&self, span: &Id) -> Id {
        self.inner.clone_span(span)
    }

    fn try_close(&self, span: Id) -> bool {
        self.inner.try_close(span)
    }

    fn current_span(&self) -> Current {
        self.inner.current_span()
    }
}
