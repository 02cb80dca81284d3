//! Finds the categories of which the parties together have `min_rows` rows, and shows no other category.
//!
//! A category's key is a hash of its name. The [descent](super::descent) follows a hash to its end only if
//! enough rows have it, so it counts a rare category only under the first few bits of its hash. A common
//! name is then spelled out by sums too, which do not show which parties have it.

use sha2::{Digest, Sha256};

use super::descent::{Bounds, Interval, Keys};
use super::pool::{Pool, impossible_sums};
use crate::{Error, ErrorKind, Result};

/// A limit on what the parties' sums can make a party allocate.
const MAX_NAME_BYTES: u64 = 1 << 28;

/// Names, each with its number of rows.
pub(crate) type Counted = Vec<(String, u64)>;

/// One party's categories of one column.
pub(crate) struct Categories {
    /// Each name after its hash, in ascending order.
    names: Vec<(u64, String)>,
    /// The rows before each name, and at last all rows.
    rows_before: Vec<u64>,
}

impl Categories {
    /// Takes distinct names, each with its number of rows.
    pub fn new(counted: impl IntoIterator<Item = (String, u64)>) -> Self {
        let hashed = counted.into_iter().map(|(name, rows)| ((hash(&name), name), rows));
        let mut hashed = Vec::from_iter(hashed);
        hashed.sort_unstable();
        let (mut rows_before, mut total) = (vec![0], 0_u64);
        for (_, rows) in &hashed {
            total = total.saturating_add(*rows);
            rows_before.push(total);
        }
        Self { names: hashed.into_iter().map(|(name, _)| name).collect(), rows_before }
    }

    /// For each column, the categories that have enough rows, with their rows at all parties together.
    #[cfg(feature = "table")]
    pub async fn common(pool: Pool<'_>, columns: &[Self]) -> Result<Vec<Counted>> {
        let keys = Vec::from_iter(columns.iter().map(|column| column as &dyn Keys));
        Self::spell(pool, columns, &super::descent::descend(pool, &keys).await?).await
    }

    /// The names of the common keys that the descent has `found`.
    ///
    /// Each party multiplies the name's length, and then each of its bytes, by its own rows of that name.
    /// Dividing a sum by the rows of all parties gives the length or the byte.
    pub(super) async fn spell(
        pool: Pool<'_>,
        columns: &[Self],
        found: &[Vec<Interval>],
    ) -> Result<Vec<Counted>> {
        let mut wanted = Vec::new();
        for (column, intervals) in found.iter().enumerate() {
            let common = intervals.iter().filter(|interval| interval.is_common(pool.min_rows));
            wanted.extend(common.map(|it| (column, it.start, it.rows()[0])));
        }
        let ours = Vec::from_iter(wanted.iter().map(|&(column, key, _)| columns[column].get(key)));
        let lengths = ours.iter().map(|(name, rows)| rows.wrapping_mul(name.len() as u64));
        let mut lengths = pool.sum(lengths.collect()).await?;
        lengths.iter_mut().zip(&wanted).for_each(|(length, (.., rows))| *length /= rows);
        if lengths.iter().copied().fold(0, u64::saturating_add) > MAX_NAME_BYTES {
            let text = format!("the categories' names take over {} MiB", MAX_NAME_BYTES >> 20);
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }

        let mut bytes = Vec::new();
        for ((name, rows), &length) in ours.iter().zip(&lengths) {
            let padded = name.bytes().chain(std::iter::repeat(0)).take(length as usize);
            bytes.extend(padded.map(|byte| rows.wrapping_mul(byte.into())));
        }
        let mut sums = pool.sum(bytes).await?.into_iter();
        let mut common = vec![Vec::new(); columns.len()];
        for ((column, key, rows), length) in wanted.into_iter().zip(lengths) {
            let name = sums.by_ref().take(length as usize).map(|sum| (sum / rows) as u8);
            let name = String::from_utf8(name.collect()).ok().filter(|name| hash(name) == key);
            common[column].push((name.ok_or_else(impossible_sums)?, rows));
        }
        Ok(common)
    }

    /// The name with this hash, and this party's rows of it.
    fn get(&self, key: u64) -> (&str, u64) {
        match self.names.binary_search_by_key(&key, |(hash, _)| *hash) {
            Ok(at) => (&self.names[at].1, self.rows_before[at + 1] - self.rows_before[at]),
            Err(_) => ("", 0),
        }
    }
}

impl Keys for Categories {
    fn bits(&self) -> u32 {
        u64::BITS
    }

    fn rows(&self) -> u64 {
        self.rows_before[self.names.len()]
    }

    fn rows_below(&self, key: u64) -> Bounds {
        [self.rows_before[self.names.partition_point(|(hash, _)| *hash < key)]; 2]
    }

    fn bins(&self) -> Option<usize> {
        None
    }
}

/// The hash has no salt. With a new salt each time, every sketch of the same rows would show new bits of
/// the rare names' hashes.
fn hash(name: &str) -> u64 {
    u64::from_be_bytes(*Sha256::digest(name).first_chunk().expect("a digest has 32 bytes"))
}
