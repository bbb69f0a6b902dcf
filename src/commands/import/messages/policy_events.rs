//! Which of a Pulsar's topics have policies of their own. Asking costs some fifty calls for each topic.

use std::collections::BTreeSet;

use geminga_wire::TopicName;

use super::entries::{Entries, Traits};
use super::reader::Side;
use super::table::{READ_AHEAD_BYTES, keyed_values};
use crate::commands::import::Importer;
use crate::commands::import::calls::Subject;
use crate::commands::import::topics::Partitioning;

const SERVICE: &str = "org.apache.pulsar.broker.service.SystemTopicBasedTopicPoliciesService";
const GLOBAL_PREFIX: &str = "__G__";

/// Those that the log of policy changes in the namespace of `any` names. `None` at any doubt.
pub(in crate::commands::import) async fn topics_with_policies(
    importer: &Importer<'_>,
    any: &TopicName,
) -> Option<BTreeSet<TopicName>> {
    let ends = &importer.ends;
    if ends.is_source_geminga || ends.source_setting("topicPoliciesServiceClassName").await.ok()? != SERVICE {
        return None;
    }
    let client = &ends.clients(&importer.clients, any).await.ok()?.source;
    let events: TopicName = format!("persistent://{}/__change_events", any.namespace()).parse().ok()?;
    let Partitioning { partitions } = ends.source.get(&Subject::topic(&events).route("partitions")).await.ok()?;
    let parts = (0..partitions).map(|index| events.partition(index)).chain((partitions == 0).then(|| events.clone()));
    let (side, mut named) = (Side { ends, client, is_source: true }, BTreeSet::new());
    for part in parts {
        let traits = Traits { is_compacted: true, ttl: None };
        let mut entries = Entries::new(side, &part, traits, None, READ_AHEAD_BYTES, false);
        while let Some(stored) = entries.next().await.ok()? {
            for (key, _) in keyed_values(&stored)? {
                let name = key.strip_prefix(GLOBAL_PREFIX).unwrap_or(&key);
                named.insert(name.parse::<TopicName>().ok().filter(|it| it.namespace() == any.namespace())?.whole());
            }
        }
    }
    Some(named)
}
