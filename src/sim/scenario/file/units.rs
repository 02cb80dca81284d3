//! The quantities of a scenario file, as people write them.

use std::time::Duration;

use serde::Deserialize;
use toml::Value;

use crate::quantity;
use crate::sim::{COORDINATOR, check_duration};

/// Defines a type that `$read` makes from any TOML value. `$read` refuses a bad value with a
/// message.
macro_rules! unit {
    ($name:ident($type:ty), $read:expr) => {
        #[derive(Clone, Copy, Default, Deserialize)]
        #[serde(try_from = "Value")]
        pub(super) struct $name(pub $type);

        impl TryFrom<Value> for $name {
            type Error = String;

            fn try_from(value: Value) -> Result<Self, String> {
                Ok(Self($read(&value)?))
            }
        }
    };
}

unit!(Time(Duration), |value: &Value| {
    let time = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
    let time = time.ok_or("expected a time such as \"25us\", \"1.5ms\" or \"10s\"")?;
    check_duration(time).map(|()| time)
});
unit!(Bytes(usize), |value| {
    let bytes = number_or(quantity::bytes, value).map(|bytes| bytes as usize);
    bytes.ok_or("expected bytes such as 8, \"64K\" or \"1M\"")
});
unit!(Bandwidth(u64), |value| {
    number_or(quantity::bits, value)
        .ok_or("expected bits a second such as \"100Mbit\" or \"10Gbit\"")
});
unit!(Process(usize), |value| {
    let rank = number_or(|text| (text == "coordinator").then_some(COORDINATOR as u64), value);
    rank.map(|rank| rank as usize).ok_or("expected a rank or \"coordinator\"")
});

/// Takes a whole number as it is, and gives a string to `parse`.
fn number_or(parse: fn(&str) -> Option<u64>, value: &Value) -> Option<u64> {
    value.as_str().map_or_else(|| value.as_integer()?.try_into().ok(), parse)
}
