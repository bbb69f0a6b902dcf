//! The names of what Pulsar, or an import, makes for its own use.

use geminga_wire::TopicName;

/// Then the target's name: the subscription that keeps the source from deleting what is not copied yet.
pub const HOLD_PREFIX: &str = "geminga-import-";

pub fn is_tenant(name: &str) -> bool {
    matches!(name, "pulsar" | "sla-monitor")
}

/// The function workers coordinate through this one.
pub fn is_namespace(name: &str) -> bool {
    name == "public/functions"
}

pub fn is_topic(topic: &TopicName) -> bool {
    let whole = topic.whole();
    let name = whole.local();
    name == "__change_events" || name.starts_with("__transaction_") || name.ends_with("__transaction_pending_ack")
}

pub fn is_subscription(name: &str) -> bool {
    matches!(name, "__compaction" | "pulsar.dedup")
        || name.starts_with("pulsar.repl.")
        || name.starts_with("__system_reader")
        || name.starts_with(HOLD_PREFIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_name_that_looks_like_pulsars_is_not_left_out() {
        let is_own = |name: &str| is_topic(&name.parse().unwrap());
        assert!(is_own("__change_events-partition-3") && is_own("orders-billing__transaction_pending_ack"));
        assert!(!is_own("__orders") && !is_own("my__change_events"));
        assert!(is_subscription("pulsar.repl.west") && !is_subscription("pulsar.replay"));
    }
}
