//! Reads the command line, with a config file beneath it, and turns any mistake into one line.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{ArgMatches, Command, Parser};

use crate::config_file;

#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// The subcommand's settings as text, by flag name, wherever they came from. Commas part the values of a list.
pub type Given = BTreeMap<String, String>;

pub fn parse<Cli: Parser>() -> Result<(Cli, Given), UsageError> {
    let arguments: Vec<OsString> = std::env::args_os().map(crate::commands::normalize_argument).collect();
    let mut command = crate::commands::with_examples(Cli::command());
    // The file may hold required settings, so it is found before anything is required.
    let glance = command.clone().ignore_errors(true).try_get_matches_from(&arguments).unwrap_or_default();
    let levels: Vec<_> = std::iter::successors(glance.subcommand(), |(_, matches)| matches.subcommand()).collect();
    if let Some((_, matches)) = levels.last()
        && let Ok(Some(path)) = matches.try_get_one::<PathBuf>("config")
    {
        let names: Vec<_> = levels.iter().map(|(name, _)| *name).collect();
        command = config_file::apply(command, &names, path)?;
    }
    let matches = command.try_get_matches_from_mut(arguments).map_err(one_line)?;
    Ok((Cli::from_arg_matches(&matches).map_err(one_line)?, given(&command, &matches)))
}

fn given(command: &Command, matches: &ArgMatches) -> Given {
    let Some((subcommand, matches)) =
        matches.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)))
    else {
        return Given::new();
    };
    let values = subcommand.get_arguments().filter_map(|argument| {
        let values = matches.try_get_raw(argument.get_id().as_str()).ok()??.map(|value| value.to_string_lossy());
        Some((argument.get_long()?.to_owned(), values.collect::<Vec<_>>().join(",")))
    });
    values.collect()
}

/// Help and version are printed whole, and end the process.
pub fn one_line(error: clap::Error) -> UsageError {
    if matches!(
        error.kind(),
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
    ) {
        error.exit();
    }
    let text = error.render().to_string();
    let lines = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more information"));
    let line = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ").replace(" tip: ", "; ");
    let hint = if matches!(error.kind(), ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand) {
        "; --help lists what is accepted"
    } else {
        ""
    };
    UsageError(format!("{}{hint}", line.trim_start_matches("error: ")))
}
