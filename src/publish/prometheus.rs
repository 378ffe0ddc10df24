//! Writes Prometheus's text format. It is not OpenMetrics, which node_exporter's textfile collector cannot read.

use std::fmt::Write;

use crate::model::join;

/// A page of metrics whose names share a prefix.
pub struct MetricsPage {
    prefix: &'static str,
    text: String,
}

impl MetricsPage {
    pub fn new(prefix: &'static str) -> Self {
        Self { prefix, text: String::new() }
    }

    /// Adds a metric with a sample for each set of [`labels`]. It is a counter if its name ends in `_total`, and
    /// otherwise a gauge.
    pub fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("{}_{name}", self.prefix);
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        samples.into_iter().for_each(|(labels, value)| _ = writeln!(self.text, "{name}{labels} {value}"));
    }

    /// Adds a metric that has no labels. With `None` it has no sample.
    pub fn single(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.family(name, help, value.into().map(|value| (String::new(), value)));
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

/// A sample's labels in braces, with each value escaped.
pub fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{{{}}}", join(pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))), ","))
}
