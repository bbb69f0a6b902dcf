//! The limits at which a server refuses, and the count of its refusals.

const REFUSALS: &str = "geminga_limit_refusals_total";

macro_rules! limits {
    ($($limit:ident $label:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Limit {
            $($limit,)*
        }

        const LABELS: &[&str] = &[$($label,)*];
    };
}

limits! {
    Connections "connections",
    HttpConnections "http_connections",
    HandshakeTime "handshake_time",
    FrameSize "frame_size",
    MessageSize "message_size",
    NameSize "name_size",
    RequestSize "request_size",
    RequestTime "request_time",
    Requests "requests",
    Memory "memory",
    SlowSender "slow_sender",
    SlowReader "slow_reader",
    Producers "producers",
    Consumers "consumers",
    Subscriptions "subscriptions",
    PublishRate "publish_rate",
    Topics "topics",
    Transactions "transactions",
}

impl Limit {
    /// Starts every count at 0, so that the first refusal shows as a rise.
    pub fn register_all() {
        metrics::describe_counter!(REFUSALS, "Connections, requests and sends that were refused at a limit");
        LABELS.iter().for_each(|label| metrics::counter!(REFUSALS, "limit" => *label).increment(0));
    }

    pub fn count_refusal(self) {
        metrics::counter!(REFUSALS, "limit" => LABELS[self as usize]).increment(1);
    }
}
