//! The other clusters that a subject replicates to, or sends its clients to.

use std::collections::{BTreeMap, BTreeSet};

use geminga_wire::clock::Millis;

use super::record::LevelState;
use super::{Migration, Rules};

impl Rules {
    fn state(&self, level: usize) -> Option<&LevelState> {
        self.layers.get(level).map(|layer| &layer.record.state)
    }

    /// The other clusters that the subject replicates to, each with the time from which messages go there.
    ///
    /// That time stays the same for as long as replication goes on, whichever level asks for it.
    pub fn remotes(&self) -> impl Iterator<Item = (&str, Millis)> {
        let (spanned, topic) = (self.state(1).map(|namespace| &namespace.remotes), self.state(2));
        let of_namespace = spanned.into_iter().flatten().map(move |(name, since)| {
            let rejoined = topic.and_then(|topic| topic.rejoined.get(name)).copied().unwrap_or(0);
            let goes_on = self.own_clusters().is_some() || *since <= rejoined;
            let own = topic.and_then(|topic| topic.remotes.get(name)).filter(|_| goes_on);
            (name, own.copied().unwrap_or(rejoined.max(*since)))
        });
        let beyond = topic.filter(|_| self.own_clusters().is_some()).into_iter().flat_map(|topic| &topic.remotes);
        let beyond = beyond.filter(move |(name, _)| spanned.is_none_or(|spanned| !spanned.contains_key(*name)));
        (of_namespace.chain(beyond.map(|(name, since)| (name, *since))))
            .filter(|(name, _)| self.own_clusters().is_none_or(|own| own.contains(name)))
            .map(|(name, since)| (name.as_str(), since))
    }

    pub fn remote_names(&self) -> BTreeSet<String> {
        self.remotes().map(|(name, _)| name.to_owned()).collect()
    }

    /// The clusters that a topic spans, if it names any.
    pub fn own_clusters(&self) -> Option<&[String]> {
        self.state(2).map(|topic| &topic.own_clusters[..]).filter(|names| !names.is_empty())
    }

    /// As they would be if the topic spanned `names`, or with none, its namespace's. Its [`Rules::change`] stores that.
    pub fn with_own_clusters(&self, names: &BTreeSet<String>, this_cluster: &str, now: Millis) -> Self {
        let (mut rules, running) = (self.clone(), BTreeMap::from_iter(self.remotes()));
        let [_, namespace, topic] = &mut rules.layers[..] else { return rules };
        let (spanned, state) = (&namespace.record.state.remotes, &mut topic.record.state);
        let stays = |name: &String| if names.is_empty() { spanned.contains_key(name) } else { names.contains(name) };
        state.remotes.retain(|name, since| stays(name) && running.get(name.as_str()) == Some(since));
        for name in names.iter().filter(|name| *name != this_cluster && !spanned.contains_key(*name)) {
            state.remotes.entry(name.clone()).or_insert(now.max(1));
        }
        state.own_clusters = names.iter().cloned().collect();
        state.rejoined.retain(|name, _| spanned.contains_key(name));
        // What was published while a cluster was left out never goes there.
        let changed =
            spanned.keys().filter(|name| !running.contains_key(name.as_str()) || state.remotes.contains_key(*name));
        state.rejoined.extend(Vec::from_iter(changed.map(|name| (name.clone(), now))));
        rules
    }

    /// As they would be if the namespace replicated to `names`. A namespace's [`Rules::change`] stores that.
    pub fn with_remotes(&self, names: BTreeSet<String>, now: Millis) -> Self {
        let mut rules = self.clone();
        if let Some(remotes) = rules.layers.get_mut(1).map(|layer| &mut layer.record.state.remotes) {
            remotes.retain(|name, _| names.contains(name));
            for name in names {
                remotes.entry(name).or_insert(now.max(1));
            }
        }
        rules
    }

    /// Whether the whole cluster is migrated, and where clients go once it or a namespace is.
    pub fn cluster_migration(&self) -> (bool, Option<&Migration>) {
        let state = &self.layers[0].record.state;
        (state.is_migrated, state.migration.as_ref())
    }

    /// Where the subject's clients are sent, if they are.
    pub fn migration(&self) -> Option<&Migration> {
        self.cluster_migration().1.filter(|_| self.layers.iter().any(|layer| layer.record.is_migrated()))
    }

    /// Whether the cluster to which clients are sent is known to have the subject's subscriptions.
    pub fn has_moved_subscriptions(&self) -> bool {
        self.state(1).is_some_and(|namespace| namespace.has_moved_subscriptions)
    }

    /// As they would be if the subject were migrated, or not. Only the cluster takes `to`. [`Rules::change`] stores that.
    pub fn with_migration(&self, is_migrated: bool, has_moved_subscriptions: bool, to: Option<Migration>) -> Self {
        let mut rules = self.clone();
        if let Some(state) = rules.layers.last_mut().map(|layer| &mut layer.record.state) {
            (state.is_migrated, state.migration) = (is_migrated, to);
            state.has_moved_subscriptions = is_migrated && has_moved_subscriptions;
        }
        rules
    }
}
