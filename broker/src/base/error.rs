use geminga_ledger::cluster::bookies::BookieOrderError;
use geminga_ledger::policy::PolicyError;
use geminga_ledger::transaction::Outcome;
use geminga_ledger::undo::CopyError;
use geminga_ledger::{DeletionBar, LedgerError, QuotaBreach};
use geminga_wire::admin::{QuotaAction, TransactionId};
use geminga_wire::http::HttpError;
use geminga_wire::pulsar::commands::ServerError;
use geminga_wire::{NameError, NamespaceName, TopicName};

#[derive(Clone, Debug, thiserror::Error)]
pub enum BrokerError {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error("cluster {0} does not exist")]
    NoCluster(String),
    #[error("tenant {0} does not exist")]
    NoTenant(String),
    #[error("namespace {0} does not exist")]
    NoNamespace(NamespaceName),
    #[error("topic {0} does not exist")]
    NoTopic(TopicName),
    #[error("subscription {0:?} does not exist")]
    NoSubscription(String),
    #[error("consumer {0} is not connected")]
    NoConsumer(u64),
    #[error("{0}")]
    Unauthenticated(String),
    /// The credentials were good once.
    #[error("{0}")]
    Expired(String),
    #[error("{0}")]
    Forbidden(String),
    /// It exists already, or is not empty.
    #[error("{0}")]
    Conflict(String),
    #[error("others keep changing it; try again")]
    Contended,
    /// It is in use, or a condition is not met.
    #[error("{0}")]
    Precondition(String),
    #[error("{0}")]
    NotAllowed(String),
    #[error("{0}")]
    ConsumerBusy(String),
    /// A Key_Shared consumer cannot have the hash ranges that it wants.
    #[error("{0}")]
    Assignment(String),
    #[error("{0}")]
    ProducerBusy(String),
    #[error("{0}")]
    ProducerFenced(String),
    #[error("the topic is terminated, and takes no more messages")]
    Terminated,
    #[error("{0}")]
    Quota(QuotaBreach),
    #[error("topic {0} has no such schema")]
    NoSchema(TopicName),
    #[error("the schema is invalid: {0}")]
    InvalidSchema(String),
    #[error("the schema is incompatible {0}")]
    IncompatibleSchema(String),
    /// It is forgotten, or is another role's, or never was.
    #[error("{0}")]
    NoTransaction(String),
    #[error("{0}")]
    TransactionAborted(String),
    /// Flink takes this one's code for a commit, so an abort must not have it.
    #[error("transaction {0} has been committed")]
    TransactionCommitted(TransactionId),
    #[error("{0}")]
    TransactionConflict(String),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("another broker owns the topic; look it up again")]
    NotOwner,
    #[error("the topic was unloaded; try again")]
    Unloaded,
    #[error("{0}")]
    NotReady(String),
    #[error("too many requests are waiting on this connection")]
    TooManyRequests,
    #[error("the broker has no memory left for {0}; try again later, or raise its --memory-limit")]
    OutOfMemory(&'static str),
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error(transparent)]
    Metadata(#[from] geminga_metadata::Error),
    /// Another broker's answer, or a refusal to which Pulsar gives a status of its own.
    #[error("{reason}")]
    WithStatus { status: u16, reason: String },
}

impl From<BookieOrderError> for BrokerError {
    fn from(error: BookieOrderError) -> Self {
        match error {
            BookieOrderError::Unknown(_) => Self::WithStatus { status: 404, reason: error.to_string() },
            BookieOrderError::Refused(reason) => Self::Precondition(reason),
            BookieOrderError::Metadata(error) => error.into(),
        }
    }
}

impl From<DeletionBar> for BrokerError {
    fn from(bar: DeletionBar) -> Self {
        match bar {
            DeletionBar::Held(_) | DeletionBar::Restored => Self::Precondition(bar.to_string()),
            DeletionBar::Unconfirmed => Self::NotReady(bar.to_string()),
        }
    }
}

impl From<CopyError> for BrokerError {
    fn from(error: CopyError) -> Self {
        match error {
            CopyError::Ledger(error) => error.into(),
            CopyError::OverBudget(breach) => Self::Quota(breach),
            CopyError::Overtaken => Self::Conflict(error.to_string()),
        }
    }
}

impl BrokerError {
    pub(crate) fn not_found(reason: String) -> Self {
        Self::WithStatus { status: 404, reason }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::WithStatus { status: 400, reason: reason.into() }
    }

    /// For a change on the condition that nobody else has made one.
    pub(crate) fn changed_meanwhile() -> Self {
        Self::Conflict("nothing was applied, since someone has changed it meanwhile".into())
    }

    /// Another broker has taken a request, and given no answer.
    pub(crate) fn in_doubt(error: &HttpError) -> Self {
        Self::WithStatus { status: 504, reason: format!("it may or may not have been done: {error}") }
    }

    pub(crate) fn unknown_transaction(id: TransactionId) -> Self {
        Self::NoTransaction(format!(
            "transaction {id} is not known: it was aborted, has ended long ago, or is another role's"
        ))
    }

    /// For one that has ended. There is a `reason` unless its client has done that.
    pub(crate) fn ended_transaction(id: TransactionId, outcome: Outcome, reason: Option<&String>) -> Self {
        match (outcome, reason) {
            (Outcome::Committed, _) => Self::TransactionCommitted(id),
            (Outcome::Aborted, Some(reason)) => {
                Self::TransactionAborted(format!("transaction {id} was aborted: {reason}"))
            }
            (Outcome::Aborted, None) => Self::TransactionAborted(format!("transaction {id} was aborted")),
        }
    }

    pub(crate) fn transaction_in_doubt(id: TransactionId) -> Self {
        Self::Precondition(format!(
            "transaction {id} was opened before metadata was restored, so only an operator can end it"
        ))
    }

    /// Also counts the refusal.
    pub(crate) fn out_of_memory(what: &'static str) -> Self {
        geminga_wire::Limit::Memory.count_refusal();
        Self::OutOfMemory(what)
    }

    pub(crate) fn code(&self) -> ServerError {
        match self {
            Self::Name(_) => ServerError::InvalidTopicName,
            Self::NoTenant(_) | Self::NoNamespace(_) | Self::NoTopic(_) => ServerError::TopicNotFound,
            Self::Unauthenticated(_) | Self::Expired(_) => ServerError::Authentication,
            Self::Forbidden(_) => ServerError::Authorization,
            Self::NoSubscription(_) => ServerError::SubscriptionNotFound,
            Self::NoConsumer(_) => ServerError::ConsumerNotFound,
            Self::Conflict(_) | Self::Precondition(_) | Self::NotAllowed(_) | Self::Policy(_) => {
                ServerError::NotAllowed
            }
            Self::ConsumerBusy(_) => ServerError::ConsumerBusy,
            Self::Assignment(_) => ServerError::ConsumerAssign,
            Self::ProducerBusy(_) => ServerError::ProducerBusy,
            Self::ProducerFenced(_) => ServerError::ProducerFenced,
            Self::Terminated => ServerError::TopicTerminated,
            Self::Quota(breach) if breach.action == QuotaAction::ProducerRequestHold => ServerError::QuotaHold,
            Self::Quota(_) => ServerError::QuotaException,
            Self::NoTransaction(_) | Self::TransactionAborted(_) => ServerError::TransactionNotFound,
            Self::TransactionCommitted(_) => ServerError::InvalidTxnStatus,
            Self::TransactionConflict(_) => ServerError::TransactionConflict,
            Self::NoSchema(_) => ServerError::TopicNotFound,
            Self::InvalidSchema(_) | Self::IncompatibleSchema(_) => ServerError::IncompatibleSchema,
            Self::TooManyRequests | Self::OutOfMemory(_) => ServerError::TooManyRequests,
            Self::Ledger(
                LedgerError::TooFewBookies { .. } | LedgerError::Unreadable { .. } | LedgerError::NoEntry { .. },
            ) => ServerError::Persistence,
            Self::NoCluster(_) | Self::WithStatus { status: 400..500, .. } => ServerError::NotAllowed,
            Self::NotOwner
            | Self::Unloaded
            | Self::NotReady(_)
            | Self::Contended
            | Self::Ledger(_)
            | Self::Metadata(_)
            | Self::WithStatus { .. } => ServerError::ServiceNotReady,
        }
    }

    pub(crate) fn status(&self) -> u16 {
        match self {
            Self::NoTenant(_)
            | Self::NoNamespace(_)
            | Self::NoTopic(_)
            | Self::NoSubscription(_)
            | Self::NoConsumer(_) => 404,
            Self::Conflict(_) | Self::Contended | Self::Metadata(geminga_metadata::Error::Conflict) => 409,
            Self::Policy(PolicyError::Invalid(_)) => 400,
            Self::Policy(PolicyError::PausedBySuperuser(_)) => 403,
            Self::Name(_)
            | Self::Precondition(_)
            | Self::ConsumerBusy(_)
            | Self::Assignment(_)
            | Self::ProducerBusy(_)
            | Self::ProducerFenced(_)
            | Self::Terminated
            | Self::Policy(_)
            | Self::Quota(_) => 412,
            Self::Unauthenticated(_) | Self::Expired(_) => 401,
            Self::Forbidden(_) => 403,
            Self::NotAllowed(_) => 405,
            Self::NoCluster(_) | Self::NoSchema(_) | Self::NoTransaction(_) | Self::TransactionAborted(_) => 404,
            Self::IncompatibleSchema(_) | Self::TransactionCommitted(_) | Self::TransactionConflict(_) => 409,
            Self::InvalidSchema(_) => 422,
            Self::TooManyRequests | Self::OutOfMemory(_) => 429,
            Self::NotOwner | Self::Unloaded | Self::NotReady(_) | Self::Ledger(_) | Self::Metadata(_) => 503,
            Self::WithStatus { status, .. } => *status,
        }
    }
}
