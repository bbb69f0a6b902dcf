//! A cursor's record in metadata. Acknowledgements that do not fit it go to pages, of which two sets take turns.
//!
//! Changes are added to the set in use, until it has twice the items that the cursor has. So a save costs what has changed.

use geminga_metadata::record::unreadable;
use geminga_metadata::{ABSENT, Error, Item, Metadata, Revision, Txn};

use super::FlushState;
use crate::cursor::{CursorRecord, Encoded};
use crate::keys::{cursor_list_key, cursors_prefix, pages_prefix};
use crate::log::core::LogCore;
use crate::{Cursor, Stamp};

const PAGE_BYTES: usize = 256 << 10;

/// The pages that a stored record uses.
pub(super) struct Pages {
    set: bool,
    count: u32,
    /// `None` unless changes can be added to them.
    base: Option<Stamp>,
    /// The changes that the record itself has.
    changes: Vec<u8>,
    /// In the pages and in `changes`.
    items: usize,
}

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
            let (mut cursor, mut pages) = (Cursor::at(mark), None);
            let revision = CursorWrite::new(core, core.guarded(), name).store(core, &mut cursor, &mut pages).await?;
            self.all.push(StoredCursor { name: name.into(), cursor, flush: FlushState::saved(mark, revision, pages) });
        }
        Ok(())
    }
}

fn page_set_prefix(log: u64, name: &str, page_set: bool) -> String {
    format!("{}{}/", pages_prefix(log, name), u8::from(page_set))
}

fn load(log: u64, name: &str, item: &Item, items: &[Item]) -> Result<StoredCursor, Error> {
    let mut record = item.decode::<CursorRecord>()?;
    let (inline, mut acks) = (std::mem::take(&mut record.acks), Vec::new());
    for page in 0..record.pages {
        let key = format!("{}{page:08}", page_set_prefix(log, name, record.page_set));
        let index = items
            .binary_search_by(|item| item.key.cmp(&key))
            .map_err(|_| unreadable(&item.key, "a page is missing"))?;
        acks.extend(items[index].decode::<Vec<u8>>()?);
    }
    acks.extend(&inline);
    let malformed = || unreadable(&item.key, "its ranges are malformed");
    let CursorRecord { page_set: set, pages: count, base, change_bytes, .. } = record;
    let changes = inline.get(..change_bytes as usize).ok_or_else(malformed)?.to_vec();
    let (mut cursor, items) = Cursor::from_record(record, &acks).ok_or_else(malformed)?;
    if base.is_some() {
        cursor.follow_changes();
    }
    let pages = (count > 0).then(|| Box::new(Pages { set, count, base, changes, items }));
    Ok(StoredCursor { name: name.into(), flush: FlushState::saved(cursor.floor(), item.revision, pages), cursor })
}

/// One write of a cursor.
pub(super) struct CursorWrite {
    metadata: Metadata,
    /// Holds the epoch and the record's revision, so that no late page or record overwrites a newer one.
    guard: Txn,
    log: u64,
    name: String,
}

impl CursorWrite {
    pub(super) fn new(core: &LogCore, guard: Txn, name: &str) -> Self {
        Self { metadata: core.context().metadata().clone(), guard, log: core.id(), name: name.into() }
    }

    fn key(&self) -> String {
        cursors_prefix(self.log) + &self.name
    }

    /// `pages` become what they are once it has succeeded. If it fails, the log ends.
    pub(super) fn store(
        self,
        core: &LogCore,
        cursor: &mut Cursor,
        pages: &mut Option<Box<Pages>>,
    ) -> impl Future<Output = Result<Revision, Error>> + use<> {
        let (Encoded { mut record, mut rest }, inline_max) =
            (cursor.encode(), core.context().config().inline_ack_bytes);
        // The first release would misread the changes.
        let takes_changes = rest.len() <= inline_max && core.rules().is_some_and(|rules| rules.has_format_2());
        let (mut outdated_set, mut paged) = (None, Vec::new());
        match (pages.as_deref_mut(), cursor.take_changes().filter(|_| takes_changes)) {
            (Some(pages), Some((changes, items))) if pages.items + items <= 2 * cursor.items() => {
                pages.items += items;
                pages.changes.extend(changes);
                if pages.changes.len() > inline_max / 4 {
                    paged = std::mem::take(&mut pages.changes);
                }
            }
            (earlier, _) => {
                outdated_set = earlier.map(|pages| pages.set);
                let mut items = cursor.encode_items();
                let is_small = items.len() + rest.len() <= inline_max;
                let base = Some(cursor.mark()).filter(|_| takes_changes && !items.is_empty());
                if is_small || base.is_none() {
                    items.append(&mut rest);
                }
                if is_small {
                    rest = items
                } else {
                    paged = items
                }
                let set = outdated_set != Some(true);
                *pages = (!is_small)
                    .then(|| Box::new(Pages { set, count: 0, base, changes: Vec::new(), items: cursor.items() }));
            }
        }
        let mut writes = Vec::new();
        if let Some(pages) = pages {
            for page in paged.chunks(PAGE_BYTES) {
                let key = format!("{}{:08}", page_set_prefix(self.log, &self.name, pages.set), pages.count);
                writes.push(self.guard.clone().put(key, &page.to_vec()));
                pages.count += 1;
            }
            (record.page_set, record.pages, record.base) = (pages.set, pages.count, pages.base);
            (record.change_bytes, record.acks) = (pages.changes.len() as u32, pages.changes.clone());
            if pages.base.is_some() {
                cursor.follow_changes();
            }
        }
        record.acks.append(&mut rest);
        // A lost answer is read back by the first operation.
        let mut txn = self.guard.clone().put(self.key(), &record);
        if let Some(set) = outdated_set {
            txn = txn.delete_prefix(page_set_prefix(self.log, &self.name, set));
        }
        async move { self.metadata.settle_in_turn(writes.into_iter().chain([txn])).await }
    }

    /// Returns the new revision of the list of cursors.
    pub(super) async fn delete(self, claim: u64) -> Result<Revision, Error> {
        let txn = self.guard.clone().put(cursor_list_key(self.log), &claim);
        self.metadata.settle(txn.delete(self.key()).delete_prefix(pages_prefix(self.log, &self.name))).await
    }
}
