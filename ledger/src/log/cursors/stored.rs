//! A cursor's record in metadata. Acknowledgements that do not fit it go to pages, of which two sets take turns.

use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Item, Metadata, Revision, Txn};

use super::FlushState;
use crate::cursor::CursorRecord;
use crate::keys::{cursor_list_key, cursors_prefix, pages_prefix};
use crate::log::core::LogCore;
use crate::{Cursor, Stamp};

const INLINE_BYTES_MAX: usize = 16 << 10;
const PAGE_BYTES: usize = 256 << 10;

pub(crate) struct StoredCursor {
    pub(super) name: String,
    pub(super) cursor: Cursor,
    pub(super) flush: FlushState,
}

/// The cursors of a log that is being opened.
pub(crate) struct StoredCursors {
    pub(super) all: Vec<StoredCursor>,
    pub(super) list_revision: Revision,
}

impl StoredCursors {
    /// `items` are the log's records. A deleted log needs none of its cursors.
    pub(crate) fn load(core: &LogCore, items: &[Item]) -> Result<Self, Error> {
        let (prefix, bookie_view) = (cursors_prefix(core.id()), cursor_list_key(core.id()));
        let records = items.iter().filter(|item| item.key.starts_with(&prefix) && !core.is_deleted());
        Ok(Self {
            all: records
                .map(|item| load(core.id(), &item.key[prefix.len()..], item, items))
                .collect::<Result<_, _>>()?,
            list_revision: items.iter().find(|item| item.key == bookie_view).map_or(ABSENT, |item| item.revision),
        })
    }

    /// The furthest entry that any has acknowledged.
    pub(crate) fn furthest(&self) -> Stamp {
        self.all.iter().map(|stored| stored.cursor.furthest()).max_by_key(|stamp| stamp.sequence).unwrap_or_default()
    }

    /// Moves a cursor up to `mark`. One that is missing is stored there, unless that is the log's end.
    pub(crate) async fn advance(&mut self, core: &mut LogCore, name: &str, mark: Stamp) -> Result<(), Error> {
        if let Some(stored) = self.all.iter_mut().find(|stored| stored.name == name) {
            stored.cursor.ack_through(mark);
        } else if mark != core.end() {
            let (cursor, write) = (Cursor::at(mark), CursorWrite::new(core, core.guarded(), name, None));
            let (revision, page_set) = write.store(cursor.to_record()).await?;
            self.all.push(StoredCursor {
                name: name.into(),
                cursor,
                flush: FlushState::saved(mark, revision, page_set),
            });
        }
        Ok(())
    }
}

fn page_set_prefix(log: u64, name: &str, page_set: bool) -> String {
    format!("{}{}/", pages_prefix(log, name), u8::from(page_set))
}

fn load(log: u64, name: &str, item: &Item, items: &[Item]) -> Result<StoredCursor, Error> {
    let mut record = item.decode::<CursorRecord>()?;
    let mut acks = std::mem::take(&mut record.acks);
    for page in 0..record.pages {
        let key = format!("{}{page:08}", page_set_prefix(log, name, record.page_set));
        let index = items
            .binary_search_by(|item| item.key.cmp(&key))
            .map_err(|_| unreadable(&item.key, "a page is missing"))?;
        acks.extend(items[index].decode::<Vec<u8>>()?);
    }
    let page_set = (record.pages > 0).then_some(record.page_set);
    let cursor = Cursor::from_record(record, &acks).ok_or_else(|| unreadable(&item.key, "its ranges are malformed"))?;
    Ok(StoredCursor { name: name.into(), flush: FlushState::saved(cursor.floor(), item.revision, page_set), cursor })
}

/// One write of a cursor.
pub(super) struct CursorWrite {
    metadata: Metadata,
    /// Holds the epoch and the record's revision, so that no late page or record overwrites a newer one.
    guard: Txn,
    log: u64,
    name: String,
    old_page_set: Option<bool>,
}

impl CursorWrite {
    pub(super) fn new(core: &LogCore, guard: Txn, name: &str, old_page_set: Option<bool>) -> Self {
        Self { metadata: core.context().metadata().clone(), guard, log: core.id(), name: name.into(), old_page_set }
    }

    fn key(&self) -> String {
        cursors_prefix(self.log) + &self.name
    }

    pub(super) async fn store(
        self,
        (mut record, acks): (CursorRecord, Vec<u8>),
    ) -> Result<(Revision, Option<bool>), Error> {
        if acks.len() <= INLINE_BYTES_MAX {
            record.acks = acks;
        } else {
            record.page_set = self.old_page_set != Some(true);
            for page in acks.chunks(PAGE_BYTES) {
                let key = format!("{}{:08}", page_set_prefix(self.log, &self.name, record.page_set), record.pages);
                self.metadata.settle(self.guard.clone().put(key, &page.to_vec())).await?;
                record.pages += 1;
            }
        }
        let mut txn = self.guard.clone().put(self.key(), &record);
        if let Some(old) = self.old_page_set {
            txn = txn.delete_prefix(page_set_prefix(self.log, &self.name, old));
        }
        Ok((self.metadata.settle(txn).await?, (record.pages > 0).then_some(record.page_set)))
    }

    /// Returns the new revision of the list of cursors.
    pub(super) async fn delete(self, claim: u64) -> Result<Revision, Error> {
        let txn = self.guard.clone().put(cursor_list_key(self.log), &claim);
        self.metadata.settle(txn.delete(self.key()).delete_prefix(pages_prefix(self.log, &self.name))).await
    }
}
