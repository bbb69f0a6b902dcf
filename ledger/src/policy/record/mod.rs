//! The stored record of one level.

use std::collections::BTreeMap;

use geminga_wire::policy::{Author, DECLARATIONS, Level, Policies, Policy, PolicyChange, PolicyKind};
use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};

use super::stored::Stored;
use crate::records::DeletionOrder;

/// The policies of the cluster, a namespace or a topic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyRecord {
    /// By their tags.
    policies: BTreeMap<u32, Stored>,
    pub(super) state: LevelState,
}

/// The record's fields that are not policies. They share its tags with the policies, and 46 to 59 are kept for them.
#[derive(Clone, PartialEq, Message)]
pub(super) struct LevelState {
    /// Of the cluster: E and Qw where no level sets a persistence. Qa is a majority of them.
    #[prost(uint32, tag = 10)]
    pub(super) default_copies: u32,
    /// Of a namespace: its topics are being deleted, and no new one may be made.
    #[prost(bool, tag = 11)]
    is_deleting: bool,
    /// Who last set or removed each policy, by its name in JSON.
    #[prost(btree_map = "string, message", tag = 40)]
    authors: BTreeMap<String, AuthorRecord>,
    /// Of a namespace that is being deleted: the role that asked.
    #[prost(string, optional, tag = 41)]
    deleted_by: Option<String>,
    /// The other clusters that a namespace replicates to, or a topic beyond its namespace, and since when.
    #[prost(btree_map = "string, uint64", tag = 42)]
    pub(super) remotes: BTreeMap<String, u64>,
    /// The pause is a tenant admin's. One that does not say so counts as a superuser's, which keeps more.
    #[prost(bool, tag = 43)]
    pub(super) is_pause_by_tenant: bool,
    /// Of a topic: the only clusters that it spans, this one among them. Empty for all.
    #[prost(string, repeated, tag = 44)]
    pub(super) own_clusters: Vec<String>,
    /// Of a topic: until when it is known to have left each cluster out.
    #[prost(btree_map = "string, uint64", tag = 45)]
    pub(super) rejoined: BTreeMap<String, u64>,
    /// Of the cluster: version 2 of the stored formats is active.
    #[prost(bool, tag = 46)]
    pub(super) has_format_2: bool,
    /// Of the cluster: it was founded by a release that has version 2, which it therefore activates by itself.
    #[prost(bool, tag = 47)]
    pub(super) wants_format_2: bool,
    /// Differs after each change of the undo window here. Deleted topics follow a window only once it is changed.
    #[prost(uint64, tag = 48)]
    pub(super) undo_change: u64,
    /// Of a namespace that is being deleted.
    #[prost(message, optional, tag = 49)]
    deletion_order: Option<DeletionOrder>,
    /// Of a namespace: its topics are coming back, so no new one may take a name.
    #[prost(bool, tag = 50)]
    is_undeleting: bool,
    /// Of the cluster or a namespace: its clients are sent to another cluster.
    #[prost(bool, tag = 51)]
    pub(super) is_migrated: bool,
    /// Of the cluster: where that is.
    #[prost(message, optional, tag = 52)]
    pub(super) migration: Option<Migration>,
    /// Of a migrated namespace: the other cluster has its subscriptions already.
    #[prost(bool, tag = 53)]
    pub(super) has_moved_subscriptions: bool,
    /// Of the cluster: its pause comes from a restore. Bookies read this field too.
    #[prost(bool, tag = 60)]
    pub(super) follows_restore: bool,
}

/// The cluster that clients are sent to.
#[derive(Clone, PartialEq, Message, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Migration {
    #[prost(string, optional, tag = 1)]
    pub service_url: Option<String>,
    #[prost(string, optional, tag = 2)]
    pub service_url_tls: Option<String>,
    #[prost(string, optional, tag = 3)]
    pub broker_service_url: Option<String>,
    #[prost(string, optional, tag = 4)]
    pub broker_service_url_tls: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
struct AuthorRecord {
    #[prost(string, tag = 1)]
    role: String,
    #[prost(uint64, tag = 2)]
    at: u64,
}

impl PolicyRecord {
    /// `None` if the cluster is not new. Metadata that has gone back to before its first broker has only the pause.
    pub fn for_new_cluster(self, default_copies: u32) -> Option<Self> {
        let is_new = self.state.default_copies == 0;
        is_new.then_some(Self { state: LevelState { default_copies, wants_format_2: true, ..self.state }, ..self })
    }

    pub fn is_deleting(&self) -> bool {
        self.state.is_deleting
    }

    pub fn marked_as_deleting(&self, role: Option<&str>, order: DeletionOrder) -> Self {
        let (deleted_by, deletion_order) = (role.map(String::from), self.state.deletion_order.or(Some(order)));
        let state = LevelState { is_deleting: true, deleted_by, deletion_order, ..self.state.clone() };
        Self { policies: self.policies.clone(), state }
    }

    /// The order under which the namespace is being deleted, or is coming back.
    pub fn deletion_order(&self) -> Option<DeletionOrder> {
        self.state.deletion_order
    }

    pub fn is_undeleting(&self) -> bool {
        self.state.is_undeleting
    }

    pub fn marked_as_undeleting(&self) -> Self {
        let state = LevelState { is_deleting: false, deleted_by: None, is_undeleting: true, ..self.state.clone() };
        Self { policies: self.policies.clone(), state }
    }

    pub fn unmarked(&self) -> Self {
        let Self { policies, state } = self.marked_as_undeleting();
        Self { policies, state: LevelState { is_undeleting: false, deletion_order: None, ..state } }
    }

    /// With a policy that is known to be valid.
    pub fn with(mut self, policy: Policy) -> Self {
        self.policies.extend([field_of(policy)]);
        self
    }

    /// The role that asked to delete the namespace.
    pub fn deleted_by(&self) -> Option<&str> {
        self.state.deleted_by.as_deref()
    }

    /// The other clusters that the namespace replicates to, or that the topic does beyond its namespace.
    pub fn remotes(&self, level: Level) -> impl Iterator<Item = &String> {
        self.state.remotes.keys().filter(move |name| level != Level::Topic || self.state.own_clusters.contains(name))
    }

    pub fn is_migrated(&self) -> bool {
        self.state.is_migrated
    }

    pub(super) fn authors(&self) -> impl Iterator<Item = (PolicyKind, Author)> {
        self.state.authors.iter().filter_map(|(name, AuthorRecord { role, at })| {
            Some((serde_json::from_value(name.as_str().into()).ok()?, Author { role: role.clone(), at: *at }))
        })
    }

    pub(super) fn set_author(&mut self, kind: PolicyKind, author: Option<&Author>) {
        let Ok(serde_json::Value::String(name)) = serde_json::to_value(kind) else { return };
        match author {
            Some(Author { role, at }) => self.state.authors.insert(name, AuthorRecord { role: role.clone(), at: *at }),
            None => self.state.authors.remove(&name),
        };
    }

    pub(crate) fn paused_after_restore(mut self) -> Self {
        self.policies.extend([field_of(Policy::DeletionPaused(true))]);
        Self { state: LevelState { follows_restore: true, is_pause_by_tenant: false, ..self.state }, ..self }
    }

    pub(super) fn with_policies(&self, policies: &Policies) -> Self {
        let mut state = self.state.clone();
        state.follows_restore &= policies.deletion_paused == Some(true);
        Self { policies: policies.iter().map(field_of).collect(), state }
    }

    /// `None` if any is unknown or invalid: a policy is never guessed at.
    pub(super) fn policies(&self) -> Option<Policies> {
        let mut policies = Policies::default();
        for (&tag, value) in &self.policies {
            let policy = value.to_policy(kind_of(tag)?)?;
            super::validate::check(&policy).ok()?;
            policies.apply(PolicyChange::Set(policy));
        }
        Some(policies)
    }
}

fn field_of(policy: Policy) -> (u32, Stored) {
    (policy.kind().declaration().tag, Stored::of(policy))
}

fn kind_of(tag: u32) -> Option<PolicyKind> {
    DECLARATIONS.iter().find(|declared| declared.tag == tag).map(|declared| declared.kind)
}

/// Written out, since the table of policies gives their tags.
impl Message for PolicyRecord {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.policies.iter().for_each(|(&tag, value)| value.encode(tag, buffer));
        self.state.encode_raw(buffer);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if kind_of(tag).is_none() {
            return self.state.merge_field(tag, wire_type, buffer, context);
        }
        self.policies.insert(tag, Stored::decode(wire_type, buffer, context)?);
        Ok(())
    }

    fn encoded_len(&self) -> usize {
        self.policies.iter().map(|(&tag, value)| value.encoded_len(tag)).sum::<usize>() + self.state.encoded_len()
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests;
