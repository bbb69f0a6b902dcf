//! Reads the command line, with a config file beneath it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::{ArgMatches, Command, Parser};

use super::config_file;
use super::usage::{UsageError, one_line};

/// The subcommand's settings as text, by flag name, wherever they came from. Commas part the values of a list.
pub type Given = BTreeMap<String, String>;

/// `command` is `Cli`'s own, with any additions to its help.
pub fn parse<Cli: Parser>(mut command: Command) -> Result<(Cli, Given), UsageError> {
    let arguments: Vec<OsString> = std::env::args_os().map(normalize_argument).collect();
    // The file may hold required settings, so it is found before anything is required.
    let glance =
        without_service_links(command.clone()).ignore_errors(true).try_get_matches_from(&arguments).unwrap_or_default();
    let levels: Vec<_> = std::iter::successors(glance.subcommand(), |(_, matches)| matches.subcommand()).collect();
    if let Some((_, matches)) = levels.last()
        && let Ok(Some(path)) = matches.try_get_one::<PathBuf>("config")
    {
        let names: Vec<_> = levels.iter().map(|(name, _)| *name).collect();
        command = config_file::apply(command, &names, path)?;
    }
    let mut command = without_service_links(command);
    let matches = command.try_get_matches_from_mut(arguments).map_err(one_line)?;
    Ok((Cli::from_arg_matches(&matches).map_err(one_line)?, given(&command, &matches)))
}

/// Kubernetes sets `NAME_PORT=tcp://…` for each service, and one may be named `geminga` or `geminga-http`.
fn without_service_links(command: Command) -> Command {
    let is_link = |name: &OsStr| {
        let has_scheme = |value: String| ["tcp://", "udp://", "sctp://"].iter().any(|it| value.starts_with(it));
        name.as_encoded_bytes().ends_with(b"_PORT") && std::env::var(name).is_ok_and(has_scheme)
    };
    let command = command.mut_args(|it| if it.get_env().is_some_and(is_link) { it.env(None) } else { it });
    command.mut_subcommands(without_service_links)
}

/// Rewrites `pulsar-admin`'s long flags with a single dash, which clap would read as bundles of short ones.
pub fn normalize_argument(argument: OsString) -> OsString {
    let long_form = argument.to_str().and_then(|text| {
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        match flag {
            "-ttl" => Some(format!("--messageTTL{value}")),
            "-lt" => Some(format!("--limitTime{value}")),
            "-md" => Some(format!("--msg-dispatch-rate{value}")),
            "-bd" => Some(format!("--byte-dispatch-rate{value}")),
            "-dt" => Some(format!("--dispatch-rate-period{value}")),
            _ => None,
        }
    });
    long_form.map_or(argument, OsString::from)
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
