//! Erasing keys or single messages, and the receipt for that. Times are milliseconds since the Unix epoch.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{Context, SHA256, digest};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::StoredId;

/// What to erase: either keys or ids.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Erase {
    /// Every stored message that has exactly one of these keys.
    pub keys: Vec<String>,
    /// These messages of one topic or partition.
    pub message_ids: Vec<StoredId>,
    /// For a dry run: [`ErasePreview::next`] of the page before.
    pub after: Option<String>,
}

impl Erase {
    /// The most keys that one erasure takes.
    pub const KEYS_MAX: usize = 10_000;
    /// The most ids that one erasure takes.
    pub const IDS_MAX: usize = 1000;

    /// Of these keys.
    pub fn keys(keys: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { keys: keys.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Of these messages.
    pub fn messages(ids: impl IntoIterator<Item = StoredId>) -> Self {
        Self { message_ids: ids.into_iter().collect(), ..Self::default() }
    }
}

/// What an erasure takes from one topic or partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct ErasedIn {
    /// Its full name.
    pub topic: String,
    /// With those that only its undo window or its compacted view has.
    pub messages: u64,
    /// Batches that are encrypted or malformed, and so may keep a message that was to go.
    pub opaque_batches: u64,
}

impl ErasedIn {
    /// One for each topic in which anything was found, by name.
    pub fn totals(parts: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut topics = std::collections::BTreeMap::<String, Self>::new();
        for Self { topic, messages, opaque_batches } in
            parts.into_iter().filter(|it| it.messages + it.opaque_batches > 0)
        {
            let sum = topics.entry(topic.clone()).or_insert(Self { topic, ..Self::default() });
            sum.messages += messages;
            sum.opaque_batches += opaque_batches;
        }
        topics.into_values().collect()
    }
}

/// One page of a dry run. The pages add up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct ErasePreview {
    /// Those in which this page has found something.
    pub topics: Vec<ErasedIn>,
    /// The clusters that would be told to erase too.
    pub other_clusters: Vec<String>,
    /// Where to go on, unless this is the last page.
    pub next: Option<String>,
    /// From 0 to 1.
    pub progress: f64,
    /// How much this page has read.
    pub scanned_bytes: u64,
}

/// Names an erasure in every cluster. Written as 16 hex digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ErasureId(pub u64);

impl fmt::Display for ErasureId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for ErasureId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16);
        number.map(Self).ok_or_else(|| format!("{text:?} is not an erasure's id, which has 16 hex digits"))
    }
}

impl From<ErasureId> for String {
    fn from(id: ErasureId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for ErasureId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// How far an erasure has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub enum ErasureState {
    /// Some topic may still serve the messages.
    #[default]
    Hiding,
    /// They are hidden, and some holder has not confirmed.
    Erasing,
    /// A legal hold, or the pause after a restore, keeps it from going on.
    Suspended,
    /// Every holder has confirmed.
    Complete,
    /// It has ended, but something was out of reach.
    Incomplete,
}

impl ErasureState {
    /// Whether nothing more will be done.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Complete | Self::Incomplete)
    }
}

impl fmt::Display for ErasureState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(json!(self).as_str().unwrap_or_default())
    }
}

/// What kind of place may have a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub enum HolderKind {
    /// One of this cluster's, with its files and its journal.
    Bookie,
    /// This cluster's.
    OffloadStore,
    /// Another one that the messages are replicated to.
    Cluster,
}

/// A place that may have a copy, and its word.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct ErasureHolder {
    /// Its kind.
    pub kind: HolderKind,
    /// The bookie's id or the cluster's name.
    pub name: String,
    /// When it confirmed that it has none of the messages.
    pub confirmed_at: Option<u64>,
    /// Why it has not.
    pub problem: Option<String>,
}

impl fmt::Display for ErasureHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            HolderKind::Bookie => write!(f, "bookie {}", self.name),
            HolderKind::OffloadStore => f.write_str("the offload store"),
            HolderKind::Cluster => write!(f, "cluster {}", self.name),
        }
    }
}

/// A cluster's signed account of one erasure. It has no key in clear.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct ErasureReceipt {
    /// The erasure.
    pub id: ErasureId,
    /// The cluster that has signed.
    pub cluster: String,
    /// A namespace, or a topic's full name.
    pub scope: String,
    /// How many different keys were named.
    pub keys: u64,
    /// What was hashed with each key, in hex.
    pub salt: String,
    /// SHA-256 over those hashes, in hex. See [`ErasureReceipt::is_for_keys`].
    pub keys_digest: String,
    /// The messages that were named, by their ids in the cluster that ordered it.
    pub message_ids: Vec<StoredId>,
    /// Who ordered it, if authentication was on.
    pub role: Option<String>,
    /// The cluster in which it was ordered, if that is another.
    pub ordered_in: Option<String>,
    /// When it was ordered.
    pub ordered_at: u64,
    /// Since when no topic here has served the messages.
    pub hidden_at: Option<u64>,
    /// When it ended.
    pub ended_at: Option<u64>,
    /// How far it has come.
    pub state: ErasureState,
    /// What it waits for besides its holders.
    pub problem: Option<String>,
    /// How many messages it has found in this cluster. This is final only once it has ended.
    pub messages: u64,
    /// Up to 1,000 of the topics that had any.
    pub topics: Vec<ErasedIn>,
    /// Every place that was asked.
    pub holders: Vec<ErasureHolder>,
    /// What may still have a copy, in words.
    pub out_of_reach: Vec<String>,
    /// The cluster's Ed25519 key, in hex.
    pub public_key: String,
    /// Over [`ErasureReceipt::signed_text`], in hex.
    pub signature: String,
}

/// What is stored in place of a key.
#[doc(hidden)]
pub fn hash_key(salt: &[u8], key: &str) -> [u8; 16] {
    let mut context = Context::new(&SHA256);
    context.update(salt);
    context.update(key.as_bytes());
    context.finish().as_ref().first_chunk().copied().unwrap_or_default()
}

/// The hashes of `keys`, sorted and once each.
#[doc(hidden)]
pub fn hash_keys(salt: &[u8], keys: &[String]) -> Vec<u8> {
    std::collections::BTreeSet::from_iter(keys.iter().map(|key| hash_key(salt, key))).into_iter().flatten().collect()
}

impl ErasureReceipt {
    /// For what [`hash_keys`] gives.
    #[doc(hidden)]
    pub fn digest_of(hashes: &[u8]) -> String {
        hex::encode(digest(&SHA256, hashes))
    }

    /// Its JSON without the signature, with sorted fields and no blanks.
    pub fn signed_text(&self) -> String {
        let mut fields = json!(self);
        fields.as_object_mut().map(|fields| fields.remove("signature"));
        fields.sort_all_objects();
        fields.to_string()
    }

    /// Whether the holder of `public_key`, which is in hex, has signed it as it is.
    pub fn is_signed_by(&self, public_key: &str) -> bool {
        let (Ok(key), Ok(signature)) = (hex::decode(public_key), hex::decode(&self.signature)) else { return false };
        UnparsedPublicKey::new(&ED25519, key).verify(self.signed_text().as_bytes(), &signature).is_ok()
    }

    /// Whether exactly these keys were named, in any order.
    pub fn is_for_keys(&self, keys: &[String]) -> bool {
        self.keys > 0
            && hex::decode(&self.salt).is_ok_and(|salt| Self::digest_of(&hash_keys(&salt, keys)) == self.keys_digest)
    }
}

/// Some receipts, the newest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct ErasurePage {
    /// Those that the caller may see.
    pub receipts: Vec<ErasureReceipt>,
    /// Where to go on, unless this is the last page.
    pub next: Option<ErasureId>,
}
