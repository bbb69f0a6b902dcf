//! The commands that `explain` offers.

use geminga_ledger::{COMPACTION, Remedy};
use geminga_wire::TopicName;
use geminga_wire::admin::Level;

/// As one word of a shell command. No name has a NUL, which is all that cannot be quoted.
fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into()
}

pub(super) fn command_for(name: &TopicName, remedy: Remedy<'_>) -> String {
    let (topic, whole) = (quoted(name.path()), quoted(name.whole().path()));
    match remedy {
        Remedy::ClearBacklog { cursor } => {
            format!("geminga topics clear-backlog {topic} --subscription {}", quoted(cursor))
        }
        Remedy::KeepNothing { .. } if name.namespace().is_system() => "geminga audit set-retention --time 1d".into(),
        Remedy::KeepNothing { is_hard } => {
            format!("geminga topics set-retention {whole} --time 0 --size 0{}", if is_hard { " --soft" } else { "" })
        }
        Remedy::Compact => format!("geminga topics compact {topic}"),
        Remedy::EndCompaction => format!("geminga topics unsubscribe {topic} --subscription {COMPACTION}"),
        Remedy::ResumeDeletion(Level::Cluster) => "geminga deletion resume".into(),
        Remedy::ResumeDeletion(Level::Namespace) => format!("geminga deletion resume {}", name.namespace()),
        Remedy::ResumeDeletion(Level::Topic) => format!("geminga topics resume-deletion {whole}"),
        Remedy::CutOver => format!("geminga cut-over {} --from-admin URL --dry-run", name.namespace()),
        Remedy::ConfirmClock => "geminga cluster confirm-clock".into(),
        Remedy::ShowLegalHold(name) => format!("geminga legal-holds show {}", quoted(name)),
        Remedy::Restore => {
            format!("geminga topics restore {whole} --to {}", quoted(&format!("{}-restored", name.whole().path())))
        }
        Remedy::AbortTransaction(id) => format!("geminga transactions abort {id}"),
        Remedy::ShowTransaction(id) => format!("geminga transactions show {id}"),
        Remedy::ShowErasure(id) => format!("geminga erasures show {id}"),
        Remedy::TrimBefore(position) => format!("geminga topics trim {topic} --before {position}"),
    }
}
