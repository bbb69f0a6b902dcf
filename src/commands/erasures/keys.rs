//! The keys that an erasure names.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use geminga_wire::admin::Erase;
use tokio::io::AsyncReadExt;
use unicode_properties::{GeneralCategory, UnicodeGeneralCategory};

/// More than a request may have.
const FILE_BYTES_MAX: u64 = 4 << 20;

#[derive(Args)]
pub struct Keys {
    /// A key, exactly as `topics find` shows it; repeat it for more
    #[arg(short, long, allow_hyphen_values = true)]
    key: Vec<String>,
    /// A text file with one key on each line
    #[arg(long, value_name = "FILE")]
    keys_from: Option<PathBuf>,
}

fn is_invisible(letter: char) -> bool {
    use GeneralCategory::{Control, Format, LineSeparator, ParagraphSeparator, SpaceSeparator};
    letter != ' '
        && matches!(letter.general_category(), Control | Format | LineSeparator | ParagraphSeparator | SpaceSeparator)
}

fn is_quote(letter: char) -> bool {
    matches!(letter, '"' | '\'' | '`' | '„')
        || matches!(letter.general_category(), GeneralCategory::InitialPunctuation | GeneralCategory::FinalPunctuation)
}

/// A key that differs by what nobody can see would match nothing, and still get a receipt.
fn keys_in(text: &str) -> Result<Vec<String>> {
    let text = text.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r'])).filter(|(_, line)| !line.trim().is_empty());
    let key = |(number, line): (usize, &str)| {
        let flaw = match () {
            () if line.trim() != line => Some("begins or ends with a blank"),
            () if line.contains(is_invisible) => Some("has a tab or another invisible character"),
            () if line.starts_with(is_quote) && line.trim_end_matches([',', ';']).ends_with(is_quote) => {
                Some("is in quotes")
            }
            () => None,
        };
        ensure!(flaw.is_none(), "line {number} {}; remove that, or give this key with --key", flaw.unwrap_or_default());
        Ok(line.to_owned())
    };
    lines.map(key).collect()
}

impl Keys {
    pub async fn read(self) -> Result<Vec<String>> {
        let mut keys = self.key;
        if let Some(path) = self.keys_from {
            let read = async {
                let mut bytes = Vec::new();
                tokio::fs::File::open(&path).await?.take(FILE_BYTES_MAX).read_to_end(&mut bytes).await?;
                ensure!(
                    (bytes.len() as u64) < FILE_BYTES_MAX,
                    "it is too large; an erasure takes up to {} keys",
                    Erase::KEYS_MAX
                );
                let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
                ensure!(!is_malformed && !text.contains('\0'), "it is not UTF-8 text; save it as that");
                Some(keys_in(&text)?).filter(|keys| !keys.is_empty()).context("it has no key")
            };
            keys.extend(read.await.with_context(|| format!("cannot take keys from {}", path.display()))?);
        }
        keys.sort();
        keys.dedup();
        ensure!(keys.len() <= Erase::KEYS_MAX, "an erasure takes up to {} keys, not {}", Erase::KEYS_MAX, keys.len());
        Ok(keys)
    }
}
