//! Matching columns by their names.

use std::collections::HashMap;

/// For each of the `wanted` names, its index in `given`. Both lists must hold the same names.
/// A name may be repeated only if the order is the same too.
///
/// An error completes a sentence such as "a batch has ...".
pub(super) fn find(wanted: &[String], given: &[impl AsRef<str>]) -> Result<Vec<usize>, String> {
    let given = || given.iter().map(AsRef::as_ref);
    if given().eq(wanted) {
        return Ok((0..wanted.len()).collect());
    }
    let mut places = HashMap::new();
    for (place, name) in given().enumerate() {
        if places.insert(name, place).is_some() {
            return Err(format!("several columns {name:?}, which cannot be matched by name"));
        }
    }
    let take = |name: &String| places.remove(&**name).ok_or_else(|| format!("no column {name:?}"));
    let order = wanted.iter().map(take).collect::<Result<_, _>>()?;
    match given().find(|name| places.contains_key(name)) {
        Some(name) => Err(format!("an extra column {name:?}")),
        None => Ok(order),
    }
}

/// How a message refers to a column: by its name if it has a name, and otherwise by its index.
pub(super) fn mention(names: Option<&[String]>, column: usize) -> String {
    match names {
        Some(names) => format!("column {:?}", names[column]),
        None => format!("column {column}"),
    }
}
