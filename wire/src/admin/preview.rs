//! What a change does at once, or would.

use serde::{Deserialize, Serialize};

use super::{Cause, TransactionId};

/// What a change deletes at once, or would.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Preview {
    /// Over all topics.
    pub messages: u64,
    /// Over all topics, counting one copy.
    pub bytes: u64,
    /// The topics of which there is something to say, largest loss first.
    pub topics: Vec<TopicPreview>,
}

impl Preview {
    /// Whether any message is deleted, or lost to a subscription.
    pub fn drops_data(&self) -> bool {
        self.topics.iter().any(TopicPreview::drops_data)
    }

    /// Whether it drops data, deletes a subscription or a topic, or stops producers, now or once a pause ends.
    pub fn does_harm(&self) -> bool {
        self.topics.iter().any(TopicPreview::does_harm)
    }

    /// What the topics that a pause protects would lose in all, were deletion resumed.
    pub fn on_resume(&self) -> Self {
        self.topics.iter().filter_map(|topic| topic.on_resume.as_deref().cloned()).collect()
    }

    /// Whether any kind of harm is more than a quarter above what `earlier` showed.
    pub fn has_outgrown(&self, earlier: &Self) -> bool {
        let total = |preview: &Self| {
            let add = |sum: Harm, harm: Harm| std::array::from_fn(|kind| sum[kind].saturating_add(harm[kind]));
            preview.topics.iter().map(TopicPreview::harm).fold(Harm::default(), add)
        };
        let totals = |preview: &Self| total(preview).into_iter().chain(total(&preview.on_resume()));
        totals(self).zip(totals(earlier)).any(|(now, then)| now > then.saturating_add(then / 4))
    }
}

impl FromIterator<TopicPreview> for Preview {
    fn from_iter<I: IntoIterator<Item = TopicPreview>>(topics: I) -> Self {
        let has_news = |topic: &TopicPreview| {
            topic.does_harm() || topic.overridden || topic.compacted.is_some() || !topic.other_clusters.is_empty()
        };
        let mut topics: Vec<_> = topics.into_iter().filter(has_news).collect();
        topics.sort_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.topic.cmp(&b.topic)));
        let (messages, bytes) =
            (topics.iter().map(|topic| topic.messages).sum(), topics.iter().map(|topic| topic.bytes).sum());
        Self { messages, bytes, topics }
    }
}

/// One topic's part of a [`Preview`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct TopicPreview {
    /// Its full name.
    pub topic: String,
    /// The messages that leave the log, and those that leave the compacted view and were only there.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// The limit that lets them go.
    pub limit: Option<Cause>,
    /// A lower level sets the same policy, and that value stays in force.
    pub overridden: bool,
    /// What subscriptions lose unacknowledged.
    pub subscriptions: Vec<Loss>,
    /// What the compacted view loses and keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compacted: Option<ViewPreview>,
    /// The subscriptions that are deleted, with or without a backlog.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deleted_subscriptions: Vec<String>,
    /// The open transactions that are aborted, with all that they have sent and acknowledged on any topic.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aborted_transactions: Vec<TransactionId>,
    /// The topic itself is deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deletes_topic: bool,
    /// Why the topic would refuse producers, which it now takes. Only a dry run has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer_refusal: Option<String>,
    /// The connected producers that this refusal, or the topic's deletion, stops.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stopped_producers: Vec<String>,
    /// The clusters that keep their own copies of what an operator deletes here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_clusters: Vec<String>,
    /// All that would go, were deletion resumed, if that is more. Only a dry run under a pause has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_resume: Option<Box<TopicPreview>>,
    /// For how many milliseconds the deletion could be undone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo_window_ms: Option<u64>,
    /// Messages that are hidden or deleted already, and would be erased for good.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub erased_messages: u64,
    /// The same in bytes.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub erased_bytes: u64,
    /// The topic is deleted already, and could no longer be brought back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub erases_topic: bool,
    /// The legal holds that keep it from happening for now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub legal_holds: Vec<String>,
    /// What would follow once those holds were released, and any pause had ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_release: Option<Box<TopicPreview>>,
}

/// A figure for each kind of harm.
type Harm = [u64; 11];

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl TopicPreview {
    fn drops_data(&self) -> bool {
        self.messages > 0
            || self.erased_messages > 0
            || !self.subscriptions.is_empty()
            || self.compacted.is_some_and(|view| view.messages > 0)
    }

    fn harm(&self) -> Harm {
        [
            self.messages,
            self.bytes,
            self.compacted.map_or(0, |view| view.messages),
            self.subscriptions.iter().fold(0, |sum, loss| loss.messages.saturating_add(sum)),
            self.deleted_subscriptions.len() as u64,
            self.deletes_topic.into(),
            self.producer_refusal.is_some().into(),
            self.stopped_producers.len() as u64,
            self.erased_messages,
            self.erases_topic.into(),
            self.aborted_transactions.len() as u64,
        ]
    }

    fn does_harm(&self) -> bool {
        self.drops_data() || self.harm() != Harm::default() || self.on_resume.is_some() || self.on_release.is_some()
    }

    /// Whether it does more harm of any kind.
    #[cfg(feature = "cluster")]
    pub fn exceeds(&self, other: &Self) -> bool {
        self.harm().into_iter().zip(other.harm()).any(|(own, other)| own > other)
    }
}

/// What a change does to a compacted view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct ViewPreview {
    /// The messages that leave the view, whether or not the log has them too.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// The messages that the log lacks afterwards, and that the view goes on serving.
    pub kept_messages: u64,
    /// Their size.
    pub kept_bytes: u64,
}

/// Unacknowledged messages that a subscription is moved past.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(not(feature = "cluster"), non_exhaustive)]
pub struct Loss {
    /// The subscription.
    pub name: String,
    /// How many.
    pub messages: u64,
    /// Their size.
    pub bytes: u64,
    /// What moves it.
    pub cause: Cause,
}
