use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Where an entry is stored. Positions rise within a topic. Written `segment:entry`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// The segment, which Pulsar calls a ledger.
    pub segment: u64,
    /// The entry within the segment, from 0.
    pub entry: u64,
}

impl Position {
    /// The lowest position above this one.
    #[doc(hidden)]
    pub fn next(self) -> Self {
        Self { entry: self.entry.saturating_add(1), ..self }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.segment, self.entry)
    }
}

impl FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse =
            |(segment, entry): (&str, &str)| Some(Self { segment: segment.parse().ok()?, entry: entry.parse().ok()? });
        text.split_once(':').and_then(parse).ok_or_else(|| format!("{text:?} is not a message id; write it as 12:0"))
    }
}

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Position {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
