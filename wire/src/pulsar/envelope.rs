//! Pulsar's `BaseCommand`: a type number, and a body in the field of the same number.

use bytes::BufMut;
use prost::Message;
use prost::encoding::{self, WireType};

use super::commands;
use crate::FrameError;

const TYPE_FIELD: u32 = 1;

macro_rules! commands {
    ($($name:ident = $number:literal,)* ; $($answer:ident = $answer_number:literal,)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Command {
            $($name(commands::$name),)*
            $($answer(commands::TxnResponse),)*
            /// A command whose body Geminga does not know.
            Other { number: u32, request_id: Option<u64> },
        }

        impl Command {
            /// Every command's name and number.
            pub const ALL: &[(&str, u32)] =
                &[$((stringify!($name), $number),)* $((stringify!($answer), $answer_number),)*];

            pub fn number(&self) -> u32 {
                match self {
                    $(Self::$name(_) => $number,)*
                    $(Self::$answer(_) => $answer_number,)*
                    Self::Other { number, .. } => *number,
                }
            }

            pub(super) fn encode(&self, buffer: &mut impl BufMut) {
                encoding::uint32::encode(TYPE_FIELD, &self.number(), buffer);
                match self {
                    $(Self::$name(body) => encoding::message::encode($number, body, buffer),)*
                    $(Self::$answer(body) => encoding::message::encode($answer_number, body, buffer),)*
                    Self::Other { number, request_id } => {
                        encoding::message::encode(*number, &AnyRequest { request_id: *request_id }, buffer);
                    }
                }
            }

            fn decode_body(number: u32, body: &[u8]) -> Result<Self, prost::DecodeError> {
                Ok(match number {
                    $($number => Self::$name(Message::decode(body)?),)*
                    $($answer_number => Self::$answer(Message::decode(body)?),)*
                    _ => Self::Other { number, request_id: AnyRequest::decode(body).ok().and_then(|any| any.request_id) },
                })
            }
        }

        $(impl From<commands::$name> for Command {
            fn from(body: commands::$name) -> Self {
                Self::$name(body)
            }
        })*
    };
}

commands! {
    Connect = 2,
    Connected = 3,
    Subscribe = 4,
    Producer = 5,
    Send = 6,
    SendReceipt = 7,
    SendError = 8,
    Delivery = 9,
    Ack = 10,
    Flow = 11,
    Unsubscribe = 12,
    Success = 13,
    Error = 14,
    CloseProducer = 15,
    CloseConsumer = 16,
    ProducerSuccess = 17,
    Ping = 18,
    Pong = 19,
    Redeliver = 20,
    PartitionedMetadata = 21,
    PartitionedMetadataResponse = 22,
    Lookup = 23,
    LookupResponse = 24,
    ConsumerStats = 25,
    ConsumerStatsResponse = 26,
    ReachedEndOfTopic = 27,
    Seek = 28,
    GetLastMessageId = 29,
    GetLastMessageIdResponse = 30,
    ActiveConsumerChange = 31,
    GetTopicsOfNamespace = 32,
    GetTopicsOfNamespaceResponse = 33,
    GetSchema = 34,
    GetSchemaResponse = 35,
    AuthChallenge = 36,
    AuthResponse = 37,
    AckResponse = 38,
    GetOrCreateSchema = 39,
    GetOrCreateSchemaResponse = 40,
    NewTxn = 50,
    AddPartition = 52,
    AddSubscription = 54,
    EndTxn = 56,
    ConnectCoordinator = 62,
    ConnectCoordinatorResponse = 63,
    WatchTopicList = 64,
    WatchTopicListSuccess = 65,
    TopicListUpdate = 66,
    CloseWatcher = 67,
    TopicMigrated = 68,
    WatchLayout = 70,
    LayoutUpdate = 71,
    CloseLayout = 72,
    JoinGroup = 73,
    JoinGroupResponse = 74,
    WatchNamespace = 76,
    NamespaceUpdate = 77,
    CloseNamespace = 78,
    WatchCoordinators = 79,
    CoordinatorsUpdate = 80,
    CloseCoordinators = 81,
    LeaveGroup = 82,
    GapNotice = 1000,
    GapSeen = 1001,
    Heartbeat = 1002,
    ShareAcks = 1003,
    ;
    NewTxnResponse = 51,
    AddPartitionResponse = 53,
    AddSubscriptionResponse = 55,
    EndTxnResponse = 57,
}

/// The requests that Geminga does not know all begin with their id.
#[derive(Clone, PartialEq, Message)]
struct AnyRequest {
    #[prost(uint64, optional, tag = 1)]
    request_id: Option<u64>,
}

impl Command {
    pub(super) fn decode(mut fields: &[u8]) -> Result<Self, FrameError> {
        let (mut number, mut body) = (None, None);
        while !fields.is_empty() {
            match encoding::decode_key(&mut fields).map_err(FrameError::malformed)? {
                (TYPE_FIELD, WireType::Varint) => {
                    number = u32::try_from(encoding::decode_varint(&mut fields).map_err(FrameError::malformed)?).ok();
                }
                (field, wire_type) => {
                    encoding::check_wire_type(WireType::LengthDelimited, wire_type).map_err(FrameError::malformed)?;
                    let size = prost::decode_length_delimiter(&mut fields).map_err(FrameError::malformed)?;
                    let value =
                        fields.split_off(..size).ok_or_else(|| FrameError::malformed("a field is cut short"))?;
                    body = Some((field, value));
                }
            }
        }
        let number = number.ok_or_else(|| FrameError::malformed("the command has no type"))?;
        let body = match body {
            Some((field, body)) if field == number => body,
            // Ping and Pong.
            None if matches!(number, 18 | 19) => &[],
            _ => return Err(FrameError::malformed(format!("command {number} lacks its body"))),
        };
        Self::decode_body(number, body).map_err(FrameError::malformed)
    }

    /// The name in Pulsar's protocol of a request that Geminga does not serve.
    pub fn unsupported_name(&self) -> String {
        let name = match self.number() {
            58 => "END_TXN_ON_PARTITION",
            60 => "END_TXN_ON_SUBSCRIPTION",
            number => return format!("number {number}"),
        };
        name.into()
    }

    /// The request that this command answers.
    pub fn answered_request(&self) -> Option<u64> {
        match self {
            Self::Success(reply) => Some(reply.request_id),
            Self::Error(reply) => Some(reply.request_id),
            Self::ProducerSuccess(reply) => Some(reply.request_id),
            Self::PartitionedMetadataResponse(reply) => Some(reply.request_id),
            Self::LookupResponse(reply) => Some(reply.request_id),
            Self::GetLastMessageIdResponse(reply) => Some(reply.request_id),
            Self::GetSchemaResponse(reply) => Some(reply.request_id),
            Self::GetOrCreateSchemaResponse(reply) => Some(reply.request_id),
            Self::GetTopicsOfNamespaceResponse(reply) => Some(reply.request_id),
            Self::WatchTopicListSuccess(reply) => Some(reply.request_id),
            Self::ConsumerStatsResponse(reply) => Some(reply.request_id),
            Self::ConnectCoordinatorResponse(reply) => Some(reply.request_id),
            Self::NewTxnResponse(reply)
            | Self::AddPartitionResponse(reply)
            | Self::AddSubscriptionResponse(reply)
            | Self::EndTxnResponse(reply) => Some(reply.request_id),
            Self::AckResponse(reply) => reply.request_id,
            _ => None,
        }
    }
}
