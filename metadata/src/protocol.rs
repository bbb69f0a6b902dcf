use bincode::{Decode, Encode};
use geminga_wire::cluster::Protocol;

use crate::{Change, Error, Item, LeaseId, Page, Revision, Txn};

/// What `geminga metadata` serves.
pub struct MetadataProtocol;

impl Protocol for MetadataProtocol {
    const VERSION: u8 = 1;
    const KIND: u8 = b'M';
    type Request = Request;
    type Response = Result<Response, Error>;
}

#[derive(Debug, Encode, Decode)]
pub enum Request {
    Get {
        key: String,
    },
    List {
        prefix: String,
        after: String,
        limit: u32,
    },
    Commit(Txn),
    /// Answered at the first change, or after a while with none.
    Changes {
        prefix: String,
        after: Revision,
    },
    Grant {
        ttl_ms: u64,
    },
    Renew(LeaseId),
    Revoke(LeaseId),
}

#[derive(Debug, Encode, Decode)]
pub enum Response {
    Item(Option<Item>),
    Page(Page),
    Committed(Revision),
    Changes { changes: Vec<Change>, through: Revision },
    Granted(LeaseId),
    Done,
}
