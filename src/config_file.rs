//! A TOML file whose keys are the servers' flags. Its values become their defaults, so flags and variables win.

use std::path::Path;

use clap::{Arg, Command};
use toml::de::{DeTable, DeValue};

use crate::arguments::{UsageError, one_line};

/// Editors on Windows add a byte-order mark, or save UTF-16.
fn text_of(bytes: &[u8]) -> String {
    match bytes {
        [0xff, 0xfe, rest @ ..] => crate::text::from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => crate::text::from_utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').into(),
    }
}

/// One file may serve several kinds of node, so a key that only another server knows is checked and passed over.
pub fn apply(mut command: Command, subcommands: &[&str], path: &Path) -> Result<Command, UsageError> {
    let bytes = std::fs::read(path).map_err(|error| UsageError(format!("cannot read {}: {error}", path.display())))?;
    let text = text_of(&bytes);
    let at = |offset: usize, reason: String| {
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        UsageError(format!("{}, line {line}: {reason}", path.display()))
    };
    let table = DeTable::parse(&text).map_err(|error| {
        at(error.span().map_or(0, |span| span.start), format!("{}; write key = \"value\"", error.message()))
    })?;
    let servers =
        command.get_subcommands().filter(|server| server.get_arguments().any(|setting| setting.get_id() == "config"));
    let settings: Vec<Arg> =
        servers.flat_map(Command::get_arguments).filter(|setting| setting.get_id() != "config").cloned().collect();

    for (key, value) in table.get_ref() {
        let (flag, mistake) = (key.get_ref().replace('_', "-"), |reason| at(key.span().start, reason));
        let Some(setting) = settings.iter().find(|setting| setting.get_long() == Some(&flag)) else {
            let nearest =
                settings.iter().filter_map(Arg::get_long).min_by_key(|known| strsim::damerau_levenshtein(known, &flag));
            return Err(mistake(format!(
                "unknown key {:?}; the nearest is {:?}",
                key.get_ref(),
                nearest.unwrap_or_default()
            )));
        };
        let value = match value.get_ref() {
            DeValue::String(value) => value.to_string(),
            DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_) => text[value.span()].replace('_', ""),
            _ => return Err(mistake(format!("{flag} takes a string, a number, true or false"))),
        };
        let alone = Arg::new("value").long(flag.clone()).value_parser(setting.get_value_parser().clone());
        let checked =
            Command::new("").no_binary_name(true).arg(alone).try_get_matches_from([format!("--{flag}={value}")]);
        checked.map_err(|error| mistake(one_line(error).0))?;
        command = with_default(command, subcommands, &flag, &value);
    }
    Ok(command)
}

/// A flag that has no variable is no setting, whatever its name.
fn with_default(command: Command, subcommands: &[&str], flag: &str, value: &str) -> Command {
    match subcommands {
        [next, rest @ ..] => command.mut_subcommand(next, |inner| with_default(inner, rest, flag, value)),
        [] => command.mut_args(|own| {
            let is_setting = own.get_long() == Some(flag) && own.get_env().is_some();
            if is_setting { own.required(false).default_value(value.to_owned()) } else { own }
        }),
    }
}
