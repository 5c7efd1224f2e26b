//! A shard, which is a range of a file's rows that can be read on a machine of its own.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

const MAX_SHARDS: usize = 100_000;

/// One of several consecutive ranges of rows of about equal size. It is written `2/8`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct DataShard {
    /// The number of shards that the dataset is divided into.
    pub(crate) count: usize,
    /// The number of this shard, from 1.
    pub(crate) number: usize,
}

/// A text that is no valid [`DataShard`].
#[derive(Debug, thiserror::Error)]
#[error(
    "use I/N, such as 2/8, with I at most N, and N from 1 to {}",
    MAX_SHARDS
)]
pub struct ParseShardError;

impl FromStr for DataShard {
    type Err = ParseShardError;

    /// Cluster job arrays count from 0 or from 1. To suit both, `0/N` means `N/N`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, count) = text.split_once('/').ok_or(ParseShardError)?;
        let number: usize = number.parse().map_err(|_| ParseShardError)?;
        let count: usize = count.parse().map_err(|_| ParseShardError)?;
        if !(1..=MAX_SHARDS).contains(&count) || number > count {
            return Err(ParseShardError);
        }
        Ok(Self {
            count,
            number: if number == 0 { count } else { number },
        })
    }
}

impl fmt::Display for DataShard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.number, self.count)
    }
}

impl DataShard {
    /// The rows of this shard, among `total` rows.
    pub(super) fn range(self, total: usize) -> Range<usize> {
        total * (self.number - 1) / self.count..total * self.number / self.count
    }
}
