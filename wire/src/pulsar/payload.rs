use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};

use super::{Compression, MessageMetadata, SingleMessageMetadata};
use crate::checksum;

const CHECKSUM_MAGIC: [u8; 2] = [0x0e, 0x01];
const CHECKED_FROM: usize = 6;
pub(super) const METADATA_FROM: usize = CHECKED_FROM + 4;
/// Below this, a second pass is quicker than arithmetic.
const JOINED_BYTES_MIN: usize = 4096;
const BATCH_BYTES_MAX: usize = 64 << 20;
/// Enough for a chunk's numbers, and for the command that sends it.
const CHUNK_FRAMING_BYTES: usize = 128;
const CHUNK_BYTES_MIN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PayloadError {
    #[error("the message does not match its checksum")]
    Checksum,
    #[error("the message's metadata is malformed")]
    Malformed,
    #[error("the message's content cannot be compressed or decompressed")]
    Compression,
}

/// What follows a send or a delivery: a magic number, a CRC32C of the rest, the metadata's length, the metadata and
/// the content.
#[derive(Clone, Debug)]
pub struct Payload {
    bytes: Bytes,
    content_from: usize,
}

impl Payload {
    pub fn encode(metadata: &MessageMetadata, content: &[u8]) -> Bytes {
        Self::encode_with(metadata, &(), content)
    }

    /// All of the payload that comes before `content`, which need not be copied then.
    pub fn head_for(metadata: &MessageMetadata, content: &[u8]) -> Vec<u8> {
        let size = metadata.encoded_len();
        let mut head = Vec::with_capacity(METADATA_FROM + size);
        head.put_slice(&CHECKSUM_MAGIC);
        head.put_u32(0);
        head.put_u32(size as u32);
        metadata.encode_raw(&mut head);
        let sum = checksum::crc32c_of_two(&head[CHECKED_FROM..], content);
        head[CHECKSUM_MAGIC.len()..CHECKED_FROM].copy_from_slice(&sum.to_be_bytes());
        head
    }

    /// The payloads of a message's chunks, unless it fits one entry.
    pub fn encode_in_chunks(metadata: &MessageMetadata, content: &[u8], entry_bytes_max: usize) -> Option<Vec<Bytes>> {
        let uuid = metadata.chunked_id();
        let overhead = Self::encode(metadata, &[]).len() + uuid.len() + CHUNK_FRAMING_BYTES;
        let chunks = content.chunks(entry_bytes_max.saturating_sub(overhead).max(CHUNK_BYTES_MIN));
        (chunks.len() > 1).then(|| {
            let mut metadata = MessageMetadata {
                uuid: Some(uuid),
                num_chunks_from_msg: Some(chunks.len() as i32),
                total_chunk_msg_size: Some(content.len() as i32),
                ..metadata.clone()
            };
            let encode = |(index, chunk)| {
                metadata.chunk_id = Some(index);
                Self::encode(&metadata, chunk)
            };
            (0..).zip(chunks).map(encode).collect()
        })
    }

    /// `more` has further fields of the metadata.
    #[inline]
    pub(super) fn encode_with(metadata: &MessageMetadata, more: &impl Message, content: &[u8]) -> Bytes {
        let size = metadata.encoded_len() + more.encoded_len();
        checksummed(4 + size + content.len(), |buffer| {
            buffer.put_u32(size as u32);
            metadata.encode_raw(buffer);
            more.encode_raw(buffer);
            buffer.put_slice(content);
        })
    }

    /// Verifies the checksum. A payload without one gets one, since some clients refuse such a delivery.
    pub fn parse(bytes: Bytes) -> Result<Self, PayloadError> {
        let bytes = match bytes.strip_prefix(&CHECKSUM_MAGIC).map(<[u8]>::split_first_chunk) {
            Some(Some((sum, rest))) if u32::from_be_bytes(*sum) == checksum::crc32c(rest) => bytes,
            Some(_) => return Err(PayloadError::Checksum),
            None => checksummed(bytes.len(), |buffer| buffer.put_slice(&bytes)),
        };
        Self::stored(bytes)
    }

    /// For bytes that [`Payload::parse`] has passed before. Their checksum is not verified again.
    pub fn stored(bytes: Bytes) -> Result<Self, PayloadError> {
        let mut rest = bytes.get(CHECKED_FROM..).unwrap_or_default();
        match rest.try_get_u32() {
            Ok(size) if size as usize <= rest.len() => Ok(Self { content_from: METADATA_FROM + size as usize, bytes }),
            _ => Err(PayloadError::Malformed),
        }
    }

    pub fn metadata<M: Message + Default>(&self) -> Result<M, PayloadError> {
        M::decode(&self.bytes[METADATA_FROM..self.content_from]).map_err(|_| PayloadError::Malformed)
    }

    /// The same metadata, unknown fields included, before another content. The fields of `amendment` replace its own.
    pub fn with_content(&self, amendment: &impl Message, content: &[u8]) -> Bytes {
        Self::assemble(&[&self.bytes[METADATA_FROM..self.content_from], &amendment.encode_to_vec()], content)
    }

    /// From the pieces of its encoded metadata.
    pub(super) fn assemble(metadata: &[&[u8]], content: &[u8]) -> Bytes {
        let size: usize = metadata.iter().map(|piece| piece.len()).sum();
        checksummed(4 + size + content.len(), |buffer| {
            buffer.put_u32(size as u32);
            metadata.iter().for_each(|piece| buffer.put_slice(piece));
            buffer.put_slice(content);
        })
    }

    /// The metadata's encoded fields for which `is_kept` holds, given their tag and value.
    pub(super) fn fields(&self, is_kept: impl Fn(u32, &[u8]) -> bool) -> Result<Vec<u8>, PayloadError> {
        let mut kept = Vec::new();
        for_each_field(&self.bytes, |tag, field, value| {
            if is_kept(tag, value) {
                kept.extend_from_slice(field);
            }
        })?;
        Ok(kept)
    }

    /// With `amendment` in place of the metadata's fields for which `is_dropped` holds.
    pub(super) fn amended(
        &self,
        amendment: &impl Message,
        is_dropped: impl Fn(u32, &[u8]) -> bool,
    ) -> Result<Bytes, PayloadError> {
        let mut kept = self.fields(|tag, value| !is_dropped(tag, value))?;
        amendment.encode_raw(&mut kept);
        Ok(Self::assemble(&[&kept], &self.bytes[self.content_from..]))
    }

    /// The CRC32C of all its bytes. It trusts their checksum, so it is for a payload that was just parsed.
    pub fn sum(&self) -> u32 {
        let (mut front, back) = self.bytes.split_at(CHECKED_FROM);
        if back.len() < JOINED_BYTES_MIN {
            return checksum::crc32c(&self.bytes);
        }
        let front_sum = checksum::crc32c(front);
        front.advance(CHECKSUM_MAGIC.len());
        checksum::join(front_sum, front.get_u32(), back.len())
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn content(&self) -> Bytes {
        self.bytes.slice(self.content_from..)
    }

    /// The messages of a batch that is not encrypted. `metadata` is this payload's.
    pub fn batched(&self, metadata: &MessageMetadata) -> Result<Vec<(SingleMessageMetadata, Bytes)>, PayloadError> {
        let mut content = uncompressed(metadata, self.content())?;
        (0..metadata.num_messages_in_batch.unwrap_or(1).max(1)).map(|_| next_in_batch(&mut content)).collect()
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

/// Calls `take` with each field of a payload's metadata: its tag, all of it as it is encoded, and what follows its key.
pub(super) fn for_each_field<'a>(
    payload: &'a [u8],
    mut take: impl FnMut(u32, &'a [u8], &'a [u8]),
) -> Result<(), PayloadError> {
    let mut rest = payload.get(CHECKED_FROM..).unwrap_or_default();
    let size = rest.try_get_u32().map_err(|_| PayloadError::Malformed)?;
    rest = rest.get(..size as usize).ok_or(PayloadError::Malformed)?;
    while !rest.is_empty() {
        let field = rest;
        let (tag, kind) = decode_key(&mut rest).map_err(|_| PayloadError::Malformed)?;
        let value = rest;
        skip_field(kind, tag, &mut rest, DecodeContext::default()).map_err(|_| PayloadError::Malformed)?;
        take(tag, &field[..field.len() - rest.len()], &value[..value.len() - rest.len()]);
    }
    Ok(())
}

/// The content of a batch or of a whole message that is not encrypted, if it comes to no more than 64 MiB.
pub fn uncompressed(metadata: &MessageMetadata, content: Bytes) -> Result<Bytes, PayloadError> {
    let size = metadata.uncompressed_size.map_or(content.len(), |size| size as usize);
    let compression = Compression::try_from(metadata.compression()).ok().filter(|_| size <= BATCH_BYTES_MAX);
    compression.ok_or(PayloadError::Compression)?.decompress(content, size)
}

fn checksummed(size: usize, write: impl FnOnce(&mut BytesMut)) -> Bytes {
    let mut buffer = BytesMut::with_capacity(CHECKED_FROM + size);
    buffer.put_slice(&CHECKSUM_MAGIC);
    buffer.put_u32(0);
    write(&mut buffer);
    let sum = checksum::crc32c(&buffer[CHECKED_FROM..]);
    buffer[CHECKSUM_MAGIC.len()..CHECKED_FROM].copy_from_slice(&sum.to_be_bytes());
    buffer.freeze()
}

pub fn push_to_batch(batch: &mut Vec<u8>, metadata: &SingleMessageMetadata, content: &[u8]) {
    batch.put_u32(metadata.encoded_len() as u32);
    metadata.encode_raw(batch);
    batch.extend_from_slice(content);
}

/// Takes the first message off a batch's content.
pub fn next_in_batch(batch: &mut Bytes) -> Result<(SingleMessageMetadata, Bytes), PayloadError> {
    let size = batch.try_get_u32().map_err(|_| PayloadError::Malformed)? as usize;
    let metadata = batch.get(..size).and_then(|bytes| SingleMessageMetadata::decode(bytes).ok());
    let metadata = metadata.ok_or(PayloadError::Malformed)?;
    batch.advance(size);
    match usize::try_from(metadata.payload_size) {
        Ok(size) if size <= batch.len() => Ok((metadata, batch.split_to(size))),
        _ => Err(PayloadError::Malformed),
    }
}
