//! The encoding of callers' serde values.
//!
//! No single format carries every value. bincode cannot read back untagged enums, flattened or skipped
//! fields, or a `serde_json::Value`. MessagePack can, but reads `Some(None)` back as `None`. So a value
//! is serialised as MessagePack, and as bincode only if it does not survive the round trip through
//! MessagePack.

use rmp::Marker;
use rmp::decode::MessageLen;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use super::signature::hash;

/// The longest encoded value. Bulk numbers belong in buffers, which have no limit.
pub(crate) const MAX_VALUE_BYTES: usize = 1 << 31;

const MESSAGE_PACK: u8 = 1;
const BINCODE: u8 = 2;

pub(crate) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<u8>, String> {
    let unfit = |why: String| format!("the value cannot be serialised: {why}");
    let mut bytes = vec![MESSAGE_PACK];
    rmp_serde::encode::write_named(&mut bytes, value).map_err(|e| unfit(e.to_string()))?;
    check_len(&bytes)?;
    // In bincode, a lost `Some` turns a byte of 1 into a 0, so a copy that lost a `Some` has another
    // tally.
    let survives = |copy: T| codec::tally(&copy) == codec::tally(value);
    if decode(&bytes).is_ok_and(|copy| !has_nil(&bytes[1..]) || survives(copy)) {
        return Ok(bytes);
    }
    bytes = vec![BINCODE];
    codec::encode(value, &mut bytes).map_err(unfit)?;
    check_len(&bytes)?;
    if !survives(decode(&bytes)?) {
        return Err(unfit("it reads back as another value".to_owned()));
    }
    Ok(bytes)
}

/// Whether MessagePack bytes contain a nil. Without a nil, no `Some` can have been lost.
fn has_nil(mut rest: &[u8]) -> bool {
    while let Some(&marker) = rest.first() {
        let len = match Marker::from_u8(marker) {
            Marker::Null => return true,
            // We skip only the header of an array or a map, so that the loop goes on to its items.
            Marker::FixArray(_) | Marker::FixMap(_) => 1,
            Marker::Array16 | Marker::Map16 => 3,
            Marker::Array32 | Marker::Map32 => 5,
            _ => MessageLen::len_of(rest).unwrap_or(rest.len()),
        };
        rest = &rest[len..];
    }
    false
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    match bytes.split_first() {
        Some((&MESSAGE_PACK, body)) => rmp_serde::from_slice(body).map_err(|e| e.to_string()),
        Some((&BINCODE, body)) => codec::decode::<T, MAX_VALUE_BYTES>(body),
        _ => Err("its format is unknown".to_owned()),
    }
    .map_err(|why| format!("a value cannot be read as {}: {why}", std::any::type_name::<T>()))
}

fn check_len(bytes: &[u8]) -> Result<(), String> {
    match bytes.len() {
        ..=MAX_VALUE_BYTES => Ok(()),
        len => Err(format!("the value takes {len} bytes, and the limit is {MAX_VALUE_BYTES}")),
    }
}

/// Tells types apart by name. Module paths are left out, so that two programs may each define the
/// type.
pub(crate) fn fingerprint<T>() -> u64 {
    let is_in_path = |c: char| c.is_alphanumeric() || "_:{}".contains(c);
    let paths = std::any::type_name::<T>().split_inclusive(|c| !is_in_path(c));
    let names = paths.flat_map(|path| path.rsplit("::").next());
    hash(names.flat_map(str::as_bytes))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fmt::Debug;

    use serde::Deserialize;

    use super::*;

    fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
        assert_eq!(decode::<T>(&encode(&value).unwrap()).unwrap(), value);
    }

    #[test]
    fn values_that_defeat_one_format_survive() {
        #[derive(Serialize, Deserialize, PartialEq, Debug)]
        struct Sparse {
            #[serde(skip_serializing_if = "Option::is_none", default)]
            first: Option<u8>,
            second: u8,
            #[serde(flatten)]
            rest: BTreeMap<String, u8>,
        }
        survives(Sparse { first: None, second: 0, rest: [("x".to_owned(), 1)].into() });
        survives(serde_json::json!({"depth": [1, 2.5, null, "three"]}));
        survives(vec![None, Some(None), Some(Some(1u8))]);
        survives((Some(()), u128::MAX, f64::INFINITY, BTreeMap::from([((1, 2), 'x')])));
    }

    #[test]
    fn a_value_without_a_nil_is_serialised_once() {
        thread_local!(static COUNT: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
        fn counted<S: serde::Serializer>(it: &f32, serializer: S) -> Result<S::Ok, S::Error> {
            COUNT.set(COUNT.get() + 1);
            it.serialize(serializer)
        }
        #[derive(Serialize, Deserialize, PartialEq, Debug)]
        struct Counted(#[serde(serialize_with = "counted")] f32);
        // The bytes of -2.0 and of the length 192 look like a nil.
        survives((Counted(-2.0), vec!["x".repeat(192); 192]));
        assert_eq!(COUNT.get(), 1);
        survives((vec![Some(Some(0)); 70_000], "x".repeat(300), Some(None::<u8>)));
    }

    #[test]
    fn fingerprints_follow_names_not_paths() {
        mod elsewhere {
            pub struct String;
        }
        assert_eq!(fingerprint::<Vec<String>>(), fingerprint::<Vec<elsewhere::String>>());
        assert_ne!(fingerprint::<Vec<u32>>(), fingerprint::<Vec<i32>>());
        assert_ne!(fingerprint::<((u8,), u8)>(), fingerprint::<(u8, (u8,))>());
    }
}
