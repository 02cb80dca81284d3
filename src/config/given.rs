//! A setting as the user gave it, in a variable or in JSON.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::de::{DeserializeOwned, IntoDeserializer};
use serde_json::{Map, Value};

use crate::quantity;

pub(super) type Variables = BTreeMap<OsString, OsString>;

/// A value as the user gave it. JSON has types, so `"1"` is not a number there. A variable is
/// always text.
pub(super) enum Given<'a> {
    Json(&'a Value),
    Variable(OsString),
}

impl Given<'_> {
    pub(super) fn in_object(
        object: &Map<String, Value>,
    ) -> impl Iterator<Item = (&str, Given<'_>)> {
        object.iter().map(|(key, value)| (key.as_str(), Given::Json(value)))
    }

    /// Unlike the other errors, the error here does not show the value, which may be the token.
    pub(super) fn text(&self) -> Result<String, String> {
        match self {
            Self::Json(value) => value.as_str().ok_or("must be a string"),
            Self::Variable(value) => value.to_str().ok_or("must be valid UTF-8"),
        }
        .map(str::to_owned)
        .map_err(str::to_owned)
    }

    pub(super) fn count(&self) -> Result<usize, String> {
        match self {
            Self::Json(value) => value.as_u64().map(|count| count as usize),
            Self::Variable(_) => self.text()?.trim().parse().ok(),
        }
        .ok_or_else(|| self.expected("a whole number, 0 or more"))
    }

    pub(super) fn is_auto(&self) -> bool {
        self.text().is_ok_and(|text| text.trim().eq_ignore_ascii_case("auto"))
    }

    pub(super) fn flag(&self) -> Result<bool, String> {
        match self {
            Self::Json(value) => value.as_bool().ok_or_else(|| self.expected("true or false")),
            Self::Variable(_) => match self.text()?.trim().to_lowercase().as_str() {
                "1" | "true" => Ok(true),
                "0" | "false" => Ok(false),
                _ => Err(self.expected("1 or 0")),
            },
        }
    }

    pub(super) fn duration(&self) -> Result<Duration, String> {
        match self {
            Self::Json(Value::Number(seconds)) => quantity::duration(&seconds.to_string()),
            _ => self.text().ok().as_deref().and_then(quantity::duration),
        }
        .ok_or_else(|| self.expected("a duration such as 500ms, 10s or 5m"))
    }

    pub(super) fn ports(&self) -> Result<RangeInclusive<u16>, String> {
        let text = self.count().map(|port| port.to_string()).or_else(|_| self.text());
        let parse = |text: String| {
            let (first, last) = text.split_once('-').unwrap_or((&text, &text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
        };
        text.ok()
            .and_then(parse)
            .ok_or_else(|| self.expected("a port or a range such as 7100-7199"))
    }

    pub(super) fn choice<T: DeserializeOwned>(&self) -> Result<T, String> {
        let name = self.text()?.trim().to_lowercase();
        T::deserialize(name.into_deserializer())
            .map_err(|error: serde::de::value::Error| format!("has an {error}"))
    }

    fn expected(&self, what: &str) -> String {
        match self {
            Self::Json(value) => format!("must be {what}, not {value}"),
            Self::Variable(value) => format!("must be {what}, not {value:?}"),
        }
    }
}
