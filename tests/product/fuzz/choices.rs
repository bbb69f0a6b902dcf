//! Turns a fuzzer's bytes into decisions, so that any input means something and a small change to it a small change.

pub struct Choices<'a>(&'a [u8]);

const EDGES: [u64; 12] =
    [0, 1, 127, 4096, 65_535, 1 << 20, i32::MAX as u64, 1 << 31, u32::MAX as u64, i64::MAX as u64, 1 << 63, u64::MAX];

impl<'a> Choices<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// 0 once the input is used up.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, count: usize) -> usize {
        let bytes = if count <= 256 { 1 } else { 3 };
        (0..bytes).fold(0, |number, _| number << 8 | usize::from(self.byte())) % count.max(1)
    }

    /// Never, once the input is used up.
    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())].clone()
    }

    /// Small, or at the edge of some type.
    pub fn number(&mut self) -> u64 {
        if self.one_in(2) {
            self.pick(&EDGES).wrapping_add(self.pick(&[0, 0, 1, u64::MAX]))
        } else {
            self.below(6) as u64
        }
    }

    pub fn bytes(&mut self, count_max: usize) -> Vec<u8> {
        (0..self.below(count_max + 1)).map(|_| self.byte()).collect()
    }

    /// Damages `bytes` without regard to their meaning.
    pub fn garble(&mut self, bytes: &mut Vec<u8>) {
        let at = self.below(bytes.len() + 1);
        match self.below(5) {
            0 => bytes.truncate(at),
            1 => drop(bytes.splice(at..at, self.bytes(8))),
            2 => drop(
                bytes.splice(at..(at + 1).min(bytes.len()), [[0xfd].as_slice(), &self.number().to_le_bytes()].concat()),
            ),
            _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte = self.byte()),
        }
    }

    /// Changes one field of a protobuf message, at any depth, and leaves the encoding valid.
    pub fn change_field(&mut self, message: &[u8]) -> Vec<u8> {
        let Some(mut fields) = fields_of(message) else { return self.bytes(8) };
        let at = self.below(fields.len() + 1);
        match (self.below(8), fields.get_mut(at)) {
            (_, None) => fields.push((1 + self.below(30) as u64, Field::Number(self.number()))),
            (0, _) => drop(fields.remove(at)),
            (1, Some(field)) => {
                let copy = field.clone();
                fields.push(copy);
            }
            (_, Some((_, Field::Number(number)))) => *number = self.number(),
            (_, Some((_, Field::Bytes(bytes)))) => *bytes = self.change_field(bytes),
        }
        let mut encoded = Vec::new();
        for (tag, field) in fields {
            match field {
                Field::Number(number) => encoded.extend([tag << 3, number].into_iter().flat_map(varint)),
                Field::Bytes(bytes) => {
                    encoded.extend([tag << 3 | 2, bytes.len() as u64].into_iter().flat_map(varint).chain(bytes))
                }
            }
        }
        encoded
    }
}

#[derive(Clone)]
enum Field {
    Number(u64),
    Bytes(Vec<u8>),
}

fn varint(number: u64) -> impl Iterator<Item = u8> {
    let rests = std::iter::successors(Some(number), |rest| (*rest > 0x7f).then_some(rest >> 7));
    rests.map(|rest| if rest > 0x7f { rest as u8 | 0x80 } else { rest as u8 })
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let size = bytes.iter().take(10).position(|byte| *byte < 0x80)? + 1;
    Some(bytes.split_off(..size)?.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

fn fields_of(mut message: &[u8]) -> Option<Vec<(u64, Field)>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let (key, number) = (take_varint(&mut message)?, take_varint(&mut message)?);
        fields.push(match key & 7 {
            0 => (key >> 3, Field::Number(number)),
            2 => (key >> 3, Field::Bytes(message.split_off(..number as usize)?.to_vec())),
            _ => return None,
        });
    }
    Some(fields)
}
