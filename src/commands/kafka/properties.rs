//! Java's `.properties` format, in the encodings that editors save it in.

#[derive(Debug, PartialEq, Eq)]
pub struct Property {
    /// Where it starts, from 1.
    pub line: usize,
    pub key: String,
    pub value: String,
}

/// All properties in the order of the file, duplicates included.
pub fn parse(bytes: &[u8]) -> Vec<Property> {
    let text = decode(bytes).replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(str::trim_start).zip(1..);
    let mut properties = Vec::new();
    while let Some((mut part, line)) = lines.next() {
        if part.is_empty() || part.starts_with(['#', '!']) {
            continue;
        }
        let mut whole = String::new();
        while let Some(start) = without_continuation(part) {
            whole += start;
            part = lines.next().map_or("", |(next, _)| next);
        }
        whole += part;
        let is_separator = |letter: char| matches!(letter, '=' | ':') || letter.is_whitespace();
        let (key, rest) = whole.split_at(whole.find(is_separator).unwrap_or(whole.len()));
        let rest = rest.trim_start();
        let value = rest.strip_prefix(['=', ':']).unwrap_or(rest).trim();
        properties.push(Property { line, key: key.into(), value: value.into() });
    }
    properties
}

/// Only an odd number of backslashes continues a line; a pair is an escaped one.
fn without_continuation(line: &str) -> Option<&str> {
    let backslashes = line.len() - line.trim_end_matches('\\').len();
    line.strip_suffix('\\').filter(|_| backslashes % 2 == 1)
}

fn decode(bytes: &[u8]) -> String {
    match bytes {
        [0xFF, 0xFE, rest @ ..] => crate::text::from_utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => crate::text::from_utf16(rest, u16::from_be_bytes),
        [1..=255, 0, ..] => crate::text::from_utf16(bytes, u16::from_le_bytes),
        [0, 1..=255, ..] => crate::text::from_utf16(bytes, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => match std::str::from_utf8(rest) {
            Ok(text) => text.into(),
            Err(_) => rest.iter().map(|&latin1| char::from(latin1)).collect(),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(bytes: &[u8]) -> Vec<String> {
        parse(bytes).iter().map(|Property { line, key, value }| format!("{line}|{key}|{value}")).collect()
    }

    #[test]
    fn separators_comments_and_continuations() {
        let text = "# a=1 \\\r\n ! b=2\r\n c = 3 \r\nd:4\re 5\nf=6\\\n   7\ng=C:\\\\\nh\ni=8\\";
        assert_eq!(found(text.as_bytes()), ["3|c|3", "4|d|4", "5|e|5", "6|f|67", "8|g|C:\\\\", "9|h|", "10|i|8"]);
    }

    #[test]
    fn encodings() {
        let marked = "\u{feff}a=é\r\n";
        let little: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [marked.as_bytes(), &little, &big, &little[2..], &big[2..], b"a=\xE9"] {
            assert_eq!(found(bytes), ["1|a|é"]);
        }
    }
}
