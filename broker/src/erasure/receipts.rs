//! Signs receipts, and keeps them in metadata.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use geminga_ledger::erasure::RECEIPTS;
use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Item, Metadata, Revision, Txn};
use geminga_wire::admin::{ErasureId, ErasurePage, ErasureReceipt};
use geminga_wire::clock::Millis;
use geminga_wire::units::DAY;

use crate::base::BrokerError;

const KEPT_FOR: Millis = 3 * 365 * DAY;
const PAGE_RECEIPTS: u32 = 100;

#[derive(Clone)]
pub(crate) struct Receipts {
    metadata: Metadata,
    secrets: fn() -> Option<[u8; 32]>,
}

fn prefix() -> String {
    format!("{RECEIPTS}of/")
}

fn decode(item: &Item) -> Result<ErasureReceipt, Error> {
    serde_json::from_str(&item.decode::<String>()?).map_err(|error| unreadable(&item.key, error))
}

impl Receipts {
    pub(super) fn new(metadata: Metadata, secrets: fn() -> Option<[u8; 32]>) -> Self {
        Self { metadata, secrets }
    }

    /// The newest sorts first.
    pub(super) fn key_of(id: u64) -> String {
        format!("{}{:016x}", prefix(), !id)
    }

    /// The first erasure makes it.
    async fn signing_key(&self, makes: bool) -> Result<Ed25519KeyPair, BrokerError> {
        let key = format!("{RECEIPTS}key");
        let mut stored = self.metadata.read::<Vec<u8>>(&key).await?;
        if makes && stored.is_none() {
            let made =
                (self.secrets)().and_then(|seed| Ed25519KeyPair::from_seed_unchecked(&seed).ok()?.to_pkcs8().ok());
            let made = made.ok_or_else(|| BrokerError::NotReady("no key for receipts could be made".into()))?;
            match self.metadata.settle(Txn::default().replace(&key, ABSENT, &made.as_ref().to_vec())).await {
                Ok(_) | Err(Error::Conflict) => stored = self.metadata.read(&key).await?,
                Err(error) => return Err(error.into()),
            }
        }
        let missing = || BrokerError::not_found("this cluster has not signed any receipt".into());
        let (stored, _) = stored.ok_or_else(missing)?;
        Ok(Ed25519KeyPair::from_pkcs8(&stored).map_err(|error| unreadable(&key, error))?)
    }

    /// In hex.
    pub(crate) async fn public_key(&self) -> Result<String, BrokerError> {
        Ok(hex::encode(self.signing_key(false).await?.public_key()))
    }

    /// Adds to `txn` what replaces the receipt that has `revision`.
    pub(super) async fn store(
        &self,
        txn: Txn,
        mut receipt: ErasureReceipt,
        revision: Revision,
    ) -> Result<Txn, BrokerError> {
        let key = self.signing_key(true).await?;
        receipt.public_key = hex::encode(key.public_key());
        receipt.signature = hex::encode(key.sign(receipt.signed_text().as_bytes()));
        Ok(txn.replace(Self::key_of(receipt.id.0), revision, &serde_json::json!(receipt).to_string()))
    }

    pub(super) async fn read(&self, id: u64) -> Result<(ErasureReceipt, Revision), BrokerError> {
        let item = self.metadata.get(&Self::key_of(id)).await?.ok_or_else(|| Self::missing(ErasureId(id)))?;
        Ok((decode(&item)?, item.revision))
    }

    pub(crate) fn missing(id: ErasureId) -> BrokerError {
        BrokerError::not_found(format!("there is no erasure {id}"))
    }

    pub(crate) async fn get(&self, id: u64) -> Result<ErasureReceipt, BrokerError> {
        Ok(self.read(id).await?.0)
    }

    pub(crate) async fn page(&self, after: Option<ErasureId>) -> Result<ErasurePage, BrokerError> {
        let page = self
            .metadata
            .list(&prefix(), &after.map(|id| Self::key_of(id.0)).unwrap_or_default(), PAGE_RECEIPTS)
            .await?;
        let receipts = page.items.iter().map(decode).collect::<Result<Vec<_>, _>>()?;
        Ok(ErasurePage { next: receipts.last().filter(|_| page.has_more).map(|last| last.id), receipts })
    }

    /// Removes a page of those that ended long ago.
    pub(super) async fn forget_old(&self, now: Millis) -> Result<(), Error> {
        let cutoff = now.saturating_sub(KEPT_FOR);
        let mut items = self.metadata.list(&prefix(), &Self::key_of(cutoff << 20), PAGE_RECEIPTS).await?.items;
        items.retain(|item| decode(item).is_ok_and(|receipt| receipt.ended_at.is_some_and(|at| at < cutoff)));
        if !items.is_empty() {
            self.metadata.commit(items.into_iter().fold(Txn::default(), |txn, item| txn.delete(item.key))).await?;
        }
        Ok(())
    }
}
