//! The form in which a request crosses to another broker, which may be of an earlier release.

use geminga_wire::TopicName;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{TopicRouter, requests};
use crate::base::BrokerError;

/// A question or an order for one topic. A new one is also listed in [`Query`].
pub(crate) trait TopicRequest: Clone + Send + Sync + Into<Query> + 'static {
    type Response: Serialize + DeserializeOwned + Send + 'static;

    /// Whether it comes often, and does no harm if it arrives twice.
    const IS_ROUTINE: bool = false;

    /// Carries it out on the broker that owns the topic.
    fn run(
        self,
        owner: &TopicRouter,
        name: &TopicName,
    ) -> impl Future<Output = Result<Self::Response, BrokerError>> + Send;
}

macro_rules! queries {
    (
        without_fields { $($(#[$bare_name:meta])* $bare:ident,)* }
        with_fields { $($(#[$full_name:meta])* $full:ident,)* }
    ) => {
        /// Any request. One without fields is written as a string, and any other as an object with one key.
        #[derive(Serialize, Deserialize)]
        pub(crate) enum Query {
            $($(#[$bare_name])* $bare,)*
            $($(#[$full_name])* $full(requests::$full),)*
        }

        impl Query {
            /// Carries out another broker's request, and gives the response as it is sent back.
            pub(crate) async fn answer(self, owner: &TopicRouter, name: &TopicName) -> Result<Value, BrokerError> {
                Ok(match self {
                    $(Self::$bare => json!(requests::$bare.run(owner, name).await?),)*
                    $(Self::$full(request) => json!(request.run(owner, name).await?),)*
                })
            }
        }

        $(impl From<requests::$bare> for Query {
            fn from(_: requests::$bare) -> Self {
                Self::$bare
            }
        })*

        $(impl From<requests::$full> for Query {
            fn from(request: requests::$full) -> Self {
                Self::$full(request)
            }
        })*
    };
}

queries! {
    without_fields {
        Explain,
        Unload,
        #[serde(rename = "Urge")]
        RunPolicies,
        Compact,
        CompactionStatus,
        Terminate,
        Stats,
        #[serde(rename = "InternalStats")]
        GetInternalStats,
        StoredBytes,
        VerifyAudit,
    }
    with_fields {
        PreviewRemotes,
        PreviewPolicy,
        Act,
        #[serde(rename = "Layout")]
        GetLayout,
        Offload,
        Subscriptions,
        Subscribe,
        SubscriptionProperties,
        SetSubscriptionProperties,
        AnalyzeBacklog,
        ResetIntoBatch,
        PreviewRules,
        ReadAudit,
        PrepareTransaction,
        SettleTransactions,
        ReplicatedStatus,
        TranslateId,
        Find,
        Consume,
        ErasureBounds,
        FollowErasures,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(request: impl TopicRequest) -> Value {
        let query: Query = request.into();
        json!(query)
    }

    #[test]
    fn requests_keep_the_form_that_earlier_releases_read() {
        assert_eq!(sent(requests::RunPolicies), json!("Urge"));
        assert_eq!(sent(requests::GetInternalStats), json!("InternalStats"));
        assert_eq!(sent(requests::GetLayout(None)), json!({"Layout": null}));
        assert_eq!(
            sent(requests::Subscriptions { durable_only: true }),
            json!({"Subscriptions": {"durable_only": true}})
        );
        assert_eq!(sent(requests::SubscriptionProperties("s".into())), json!({"SubscriptionProperties": "s"}));
        let set = requests::SetSubscriptionProperties("s".into(), Default::default());
        assert_eq!(sent(set), json!({"SetSubscriptionProperties": ["s", {}]}));
    }
}
