//! What a message of `perf` says about itself, in its first bytes.

use std::time::{Instant, SystemTime};

use bytes::{Buf, BufMut};

pub const LABEL_BYTES: usize = 24;
const MAGIC: u16 = 0x9e7f;

/// Microseconds since the Unix epoch.
pub type Micros = u64;

/// Wall time that does not jump, so that processes on one machine, or on well-set ones, can compare it.
pub struct Timeline(Instant, Micros);

impl Timeline {
    pub fn new() -> Self {
        Self(Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as Micros)
    }

    pub fn now(&self) -> Micros {
        self.1 + self.0.elapsed().as_micros() as Micros
    }
}

#[derive(Clone, Copy)]
pub struct Label {
    pub run: u32,
    /// 0 for none.
    pub key: u16,
    /// Counts from 0 in each topic.
    pub number: u64,
    /// When it should have been sent, so that a stall counts for every message that it holds up.
    pub due: Micros,
}

impl Label {
    pub fn write(&self, buffer: &mut impl BufMut) {
        buffer.put_u16(MAGIC);
        buffer.put_u16(self.key);
        buffer.put_u32(self.run);
        buffer.put_u64(self.number);
        buffer.put_u64(self.due);
    }

    pub fn read(payload: &[u8]) -> Option<Self> {
        let mut fields = payload.get(..LABEL_BYTES)?;
        (fields.get_u16() == MAGIC).then(|| Self {
            key: fields.get_u16(),
            run: fields.get_u32(),
            number: fields.get_u64(),
            due: fields.get_u64(),
        })
    }
}
