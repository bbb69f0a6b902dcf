use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use geminga_ledger::offload::{Listing, Objects, OffloadError};
use parking_lot::Mutex;

/// An offload store 50 ms away, which reads 2 MiB in 25 ms.
#[derive(Debug, Default)]
pub struct Distant(pub Mutex<BTreeMap<String, Bytes>>);

impl Objects for Distant {
    fn put(&self, name: String, content: Vec<Bytes>) -> BoxFuture<'_, Result<(), OffloadError>> {
        self.0.lock().insert(name, content.concat().into());
        Box::pin(async { Ok(()) })
    }

    fn get(&self, name: String, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, OffloadError>> {
        Box::pin(async move {
            tokio::time::sleep(Duration::from_millis(50 + (range.end - range.start) / (80 << 10))).await;
            let object = self.0.lock().get(&name).cloned().ok_or(OffloadError::Missing(name))?;
            Ok(object.slice(range.start as usize..object.len().min(range.end as usize)))
        })
    }

    fn list(&self, folder: String) -> BoxFuture<'_, Result<Listing, OffloadError>> {
        let mut listing = Listing::default();
        for (name, object) in self.0.lock().iter() {
            match name
                .strip_prefix(&folder)
                .map(|rest| rest.trim_start_matches('/'))
                .map(|rest| (rest, rest.split_once('/')))
            {
                Some((_, Some((inner, _)))) => listing.folders.push(inner.into()),
                Some((leaf, None)) => listing.objects.push((leaf.into(), object.len() as u64)),
                None => {}
            }
        }
        listing.folders.dedup();
        Box::pin(tokio::time::sleep(Duration::from_millis(50)).map(|()| Ok(listing)))
    }

    fn delete(&self, name: String) -> BoxFuture<'_, Result<(), OffloadError>> {
        self.0.lock().remove(&name);
        Box::pin(async { Ok(()) })
    }
}
