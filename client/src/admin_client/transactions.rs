use geminga_wire::admin::{TransactionId, TransactionInfo};
use geminga_wire::http::{Method, escape};
use serde_json::Value;

use super::{Admin, GEMINGA};
use crate::Result;

/// From [`Admin::transactions`]. A role sees and ends its own, and a superuser all.
#[derive(Clone, Copy, Debug)]
pub struct Transactions<'a>(pub(super) &'a Admin);

impl Transactions<'_> {
    /// Those that are open or in doubt, the oldest first. With a `topic`, only those that send to it or acknowledge in it.
    pub async fn list(&self, topic: Option<&str>) -> Result<Vec<TransactionInfo>> {
        let query = topic.map(|topic| format!("?topic={}", escape(topic))).unwrap_or_default();
        self.0.get(&format!("{GEMINGA}/transactions{query}")).await
    }

    /// One that is open, or has ended lately.
    pub async fn get(&self, id: TransactionId) -> Result<TransactionInfo> {
        self.0.get(&format!("{GEMINGA}/transactions/{id}")).await
    }

    /// Discards all that it has sent, and has what it has acknowledged delivered again.
    pub async fn abort(&self, id: TransactionId) -> Result<TransactionInfo> {
        self.0.call(Method::POST, &format!("{GEMINGA}/transactions/{id}/abort"), Value::Null).await
    }

    /// Only for one that is in doubt after a restore.
    pub async fn commit(&self, id: TransactionId) -> Result<TransactionInfo> {
        self.0.call(Method::POST, &format!("{GEMINGA}/transactions/{id}/commit"), Value::Null).await
    }
}
