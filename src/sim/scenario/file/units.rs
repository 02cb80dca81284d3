//! The quantities of a scenario file, as people write them.

use std::time::Duration;

use serde::Deserialize;
use toml::Value;

use crate::quantity;
use crate::sim::{COORDINATOR, check_duration};

/// Text such as `"25us"`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Time(pub Duration);

impl TryFrom<Value> for Time {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let time = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
        let time = time.ok_or("expected a time such as \"25us\", \"1.5ms\" or \"10s\"")?;
        check_duration(time).map(|()| Self(time))
    }
}

/// A number, or text such as `"64K"`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Bytes(pub usize);

impl TryFrom<Value> for Bytes {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let bytes = number_or(quantity::bytes, &value);
        bytes.map(|bytes| Self(bytes as usize)).ok_or("expected bytes such as 8, \"64K\" or \"1M\"")
    }
}

/// Bits a second, as a number or text such as `"10Gbit"`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Bandwidth(pub u64);

impl TryFrom<Value> for Bandwidth {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let bits = number_or(quantity::bits, &value);
        bits.map(Self).ok_or("expected bits a second such as \"100Mbit\" or \"10Gbit\"")
    }
}

/// A whole number, or text for `parse`.
fn number_or(parse: fn(&str) -> Option<u64>, value: &Value) -> Option<u64> {
    value.as_str().map_or_else(|| value.as_integer()?.try_into().ok(), parse)
}

/// A rank, or `"coordinator"`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Process(pub usize);

impl TryFrom<Value> for Process {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let rank = value.as_integer().and_then(|rank| rank.try_into().ok());
        let coordinator = (value.as_str() == Some("coordinator")).then_some(COORDINATOR);
        rank.or(coordinator).map(Self).ok_or("expected a rank or \"coordinator\"")
    }
}
