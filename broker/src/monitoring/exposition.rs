//! Prometheus's text format, for series that are made anew for each scrape.
//!
//! The exporter's recorder would do, but that it takes a backslash in a label for an escape, and so confuses names.

use std::fmt::{Display, Write};

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

#[derive(Default)]
pub struct Exposition(String);

impl Exposition {
    /// Goes on from text in the same format.
    pub fn after(text: String) -> Self {
        Self(text)
    }

    pub fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
        let mut text = String::new();
        for (name, value) in pairs {
            text.extend([if text.is_empty() { "{" } else { "," }, name, "=\""]);
            for letter in value.chars() {
                match letter {
                    '\\' | '"' => text.extend(['\\', letter]),
                    _ if letter.is_control() => text.push(char::REPLACEMENT_CHARACTER),
                    _ => text.push(letter),
                }
            }
            text.push('"');
        }
        if text.is_empty() { text } else { text + "}" }
    }

    /// All of one metric's series, by their [labels](Self::labels). It is a counter if its name ends in `_total`.
    pub fn add(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (impl Display, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        for (index, (labels, value)) in series.into_iter().enumerate() {
            if index == 0 {
                let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
            }
            let _ = writeln!(self.0, "{name}{labels} {value}");
        }
    }

    pub fn add_readiness(&mut self, is_ready: bool) {
        self.add("geminga_ready", "1 while /ready answers ok", [("", f64::from(is_ready))]);
    }

    pub(super) fn append(&mut self, other: Self) {
        self.0 += &other.0;
    }
}

impl IntoResponse for Exposition {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.0).into_response()
    }
}
