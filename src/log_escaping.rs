//! Keeps unprintable characters out of the logs, whichever message or field they are in.

use std::fmt;

use tracing::field::{Field, Value, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

use crate::model::printable_lines;

/// A layer that gets each event with its unprintable characters spelt out.
pub struct Escaping<L>(pub L);

impl<S: Subscriber, L: Layer<S>> Layer<S> for Escaping<L> {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        self.0.on_new_span(attributes, id, context);
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let fields = event.metadata().fields();
        let mut texts = Texts(vec![None; fields.len()]);
        event.record(&mut texts);
        let shown: Vec<_> = texts.0.into_iter().map(|text| text.map(tracing::field::display)).collect();
        let values: Vec<_> = shown.iter().map(|text| text.as_ref().map(|text| text as &dyn Value)).collect();
        self.0.on_event(&Event::new(event.metadata(), &fields.value_set_all(&values)), context);
    }
}

/// The text of each field of an event, in their order.
struct Texts(Vec<Option<String>>);

impl Visit for Texts {
    fn record_str(&mut self, field: &Field, value: &str) {
        if let Some(text) = self.0.get_mut(field.index()) {
            *text = Some(printable_lines(value));
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
