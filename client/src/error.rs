use std::fmt;

use geminga_wire::NameError;
use geminga_wire::http::HttpError;
use geminga_wire::pulsar::commands::ServerError;
use geminga_wire::transport::Unverified;

use crate::{Gap, MessageId};

/// The result of every call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in words, with a kind that says what to do next.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    reason: String,
    /// The broker's own code, if it refused.
    code: Option<ServerError>,
    gap: Option<Box<Gap>>,
    message_id: Option<Box<MessageId>>,
}

/// The kinds of [`Error`]. A send that fails with any but [`ErrorKind::OutcomeUnknown`] was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, URL, setting or message is not acceptable. Nothing was done.
    Invalid,
    /// The tenant, namespace, topic or subscription does not exist.
    NotFound,
    /// It exists already, is in use, or clashes with something else, such as an exclusive producer. Nothing was done.
    Conflict,
    /// The credentials are missing, wrong or not entitled, or the token supplier failed. Nothing was done.
    Unauthorized,
    /// The topic is terminated, and takes no more messages.
    Terminated,
    /// The topic's backlog quota is reached. The message was not stored.
    QuotaExceeded,
    /// The broker cannot do it now. Trying again may help.
    Unavailable,
    /// No answer came, so it may or may not have been done.
    OutcomeUnknown,
    /// A reader's next messages have been deleted. [`Error::gap`] says which.
    CursorExpired,
    /// What arrived cannot be read. If it is a message, [`Error::message_id`] names it.
    Malformed,
    /// The producer, consumer or reader has been closed.
    Closed,
    /// Nothing of the transaction has happened, or will. Its messages come again, and a new one may succeed.
    TransactionAborted,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, reason: impl ToString) -> Self {
        Self { kind, reason: reason.to_string(), code: None, gap: None, message_id: None }
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "it has been closed")
    }

    pub(crate) fn expired(gap: Gap) -> Self {
        let error = Self::new(ErrorKind::CursorExpired, format!("the reader fell behind: {gap}"));
        Self { gap: Some(Box::new(gap)), ..error }
    }

    pub(crate) fn unreadable(id: MessageId, reason: impl fmt::Display) -> Self {
        let error = Self::new(ErrorKind::Malformed, format!("message {id} cannot be read: {reason}"));
        Self { message_id: Some(Box::new(id)), ..error }
    }

    pub(crate) fn refused(code: ServerError, reason: &str) -> Self {
        let kind = match code {
            ServerError::TopicNotFound | ServerError::SubscriptionNotFound => ErrorKind::NotFound,
            ServerError::ConsumerBusy
            | ServerError::ConsumerAssign
            | ServerError::ProducerBusy
            | ServerError::ProducerFenced
            | ServerError::InvalidTxnStatus
            | ServerError::TransactionConflict => ErrorKind::Conflict,
            ServerError::TransactionNotFound => ErrorKind::TransactionAborted,
            ServerError::Authentication | ServerError::Authorization => ErrorKind::Unauthorized,
            ServerError::TopicTerminated => ErrorKind::Terminated,
            ServerError::QuotaHold | ServerError::QuotaException => ErrorKind::QuotaExceeded,
            ServerError::Unknown
            | ServerError::Metadata
            | ServerError::Persistence
            | ServerError::ServiceNotReady
            | ServerError::ConsumerNotFound
            | ServerError::CoordinatorNotFound
            | ServerError::TooManyRequests => ErrorKind::Unavailable,
            _ => ErrorKind::Invalid,
        };
        Self { code: Some(code), ..Self::new(kind, reason) }
    }

    /// The broker's own, if it refused.
    #[doc(hidden)]
    pub fn code(&self) -> Option<ServerError> {
        self.code
    }

    /// Whether it is likely to pass in a moment, as when a topic moves. A lack of bookies is told at once.
    pub(crate) fn is_passing(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::OutcomeUnknown)
            && self.code != Some(ServerError::Persistence)
    }

    /// What to do next depends on this.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For [`ErrorKind::CursorExpired`]: the range that is gone, and the first position that is left.
    pub fn gap(&self) -> Option<&Gap> {
        self.gap.as_deref()
    }

    /// For [`ErrorKind::Malformed`]: the message that cannot be read. It comes again until it is acknowledged.
    pub fn message_id(&self) -> Option<MessageId> {
        self.message_id.as_deref().copied()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<geminga_wire::transport::url::UrlError> for Error {
    fn from(error: geminga_wire::transport::url::UrlError) -> Self {
        Self::new(ErrorKind::Invalid, error)
    }
}

#[doc(hidden)]
impl From<NameError> for Error {
    fn from(error: NameError) -> Self {
        Self::new(ErrorKind::Invalid, error)
    }
}

#[doc(hidden)]
impl From<Unverified> for Error {
    fn from(refusal: Unverified) -> Self {
        let advice =
            "use pulsar+ssl://, pulsar+quic:// or https://, or allow plaintext credentials on a network you trust";
        Self::new(ErrorKind::Invalid, format!("{refusal}; {advice}"))
    }
}

impl From<HttpError> for Error {
    fn from(error: HttpError) -> Self {
        let kind = match error {
            HttpError::Unverified(refusal) => return refusal.into(),
            HttpError::NoAnswer { .. } | HttpError::Status { status: 504, .. } => ErrorKind::OutcomeUnknown,
            HttpError::Status { status: 401 | 403, .. } => ErrorKind::Unauthorized,
            HttpError::Status { status: 404, .. } => ErrorKind::NotFound,
            HttpError::Status { status: 409 | 412, .. } => ErrorKind::Conflict,
            HttpError::Url(_) | HttpError::Scheme(_) | HttpError::Status { status: 400..429, .. } => ErrorKind::Invalid,
            HttpError::Unreachable { .. } | HttpError::Status { .. } => ErrorKind::Unavailable,
        };
        Self::new(kind, error)
    }
}
