//! What operators ask about a bookie, and order for it.

use std::time::Duration;

use geminga_bookie::records::{BookieLifecycle, BookieRecord, KNOWN_BOOKIES};
use geminga_metadata::{Error, Txn};
use geminga_wire::NamespaceName;
use geminga_wire::admin::{BookieAction, StopVerdict};
use geminga_wire::policy::Persistence;
use geminga_wire::units::counted;

use crate::Context;
use crate::bookies::bookie_view::{BookieInfo, BookieView, Health};
use crate::cluster::census::{SegmentInfo, Walk};
use crate::policy::Subject;
use crate::repair::{may_be_unreadable, unsound_members};

/// Until a bookie has been back for this long, owners may not have recorded what it missed.
const SETTLING_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, thiserror::Error)]
pub enum BookieOrderError {
    #[error("there is no bookie {0:?}; `geminga bookies list` shows the ids")]
    Unknown(String),
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Metadata(#[from] Error),
}

/// Changes the lifecycle state if `change` gives a new one for it. Unless it `is_emptied`, a bookie leaves with its files.
pub(crate) async fn set_lifecycle(
    context: &Context,
    id: &str,
    is_emptied: bool,
    change: impl Fn(BookieLifecycle) -> Option<BookieLifecycle>,
) -> Result<(), Error> {
    let key = format!("{KNOWN_BOOKIES}{id}");
    let Some((mut record, revision)) = context.metadata().read::<BookieRecord>(&key).await? else { return Ok(()) };
    if let Some(lifecycle) = change(record.lifecycle()) {
        record.set_lifecycle(lifecycle);
        record.was_given_up |= lifecycle.is_over();
        if lifecycle.is_over() && !is_emptied {
            record.abandoned_below = geminga_bookie::next_id(context.metadata()).await?;
        }
        context.metadata().settle(Txn::default().replace(key, revision, &record)).await?;
        tracing::info!(bookie = id, ?lifecycle, "changed a bookie's part in the cluster");
    }
    context.bookies().catch_up(id).await
}

/// What the loss of one bookie would mean for the live segments.
#[derive(Default)]
struct Impact {
    /// Segments that would have no copy to count on.
    endangered: u64,
    /// Other segments of its, which are short of a copy already.
    weakened: u64,
    /// The highest Qw of its segments.
    copies: u32,
}

/// Returns the view as it is, the view with the bookie down, and the impact of that.
async fn without(context: &Context, id: &str) -> Result<(BookieInfo, BookieView, Impact), BookieOrderError> {
    context.bookies().catch_up(id).await?;
    let mut bookie_view = BookieView::clone(&context.bookies().bookie_view());
    let info = bookie_view.0.get_mut(id).ok_or_else(|| BookieOrderError::Unknown(id.into()))?;
    let info = std::mem::replace(info, BookieInfo { health: Health::Failing, ..info.clone() });
    let (mut walk, mut impact) = (Walk::new(context.metadata()), Impact::default());
    while let Some(page) = walk.next_page(|_, record| record.members().contains(&id)).await? {
        for SegmentInfo { record, .. } in page.into_iter().filter(SegmentInfo::is_live) {
            impact.copies = impact.copies.max(record.write_quorum);
            if may_be_unreadable(&record, &bookie_view) {
                impact.endangered += 1;
            } else if unsound_members(&record, &bookie_view).len() > 1 {
                impact.weakened += 1;
            }
        }
    }
    Ok((info, bookie_view, impact))
}

fn is_audit_log(subject: &Subject) -> bool {
    subject.namespace().is_some_and(NamespaceName::is_system)
}

/// Why a policy that can be met `now` could not be met `then`. The audit log's records can wait in metadata.
fn unwritable(now: &BookieView, then: &BookieView, in_force: &[(Subject, Persistence)]) -> Option<String> {
    let mut urgent = in_force.iter().filter(|(subject, _)| !is_audit_log(subject));
    let (subject, quorum) = urgent.find(|(_, it)| now.place(it, 0).is_ok() && then.place(it, 0).is_err())?;
    let writable = then.0.values().filter(|info| info.takes_copies()).count();
    Some(format!(
        "{subject} needs {}, and could not be written with {writable}",
        counted(quorum.ack_quorum.into(), "bookie")
    ))
}

/// Why new segments would go on naming a bookie that leaves `others` behind, so that it could never be emptied.
fn irreplaceable(now: &BookieView, others: usize, in_force: &[(Subject, Persistence)]) -> Option<String> {
    let (subject, quorum) =
        in_force.iter().find(|(_, it)| others < it.write_quorum as usize && now.place(it, 0).is_ok())?;
    let whose = if is_audit_log(subject) { "the audit log".into() } else { subject.to_string() };
    Some(format!("{whose} needs {}, and the cluster has {others}", counted(quorum.write_quorum.into(), "other bookie")))
}

/// `in_force` has each persistence that new segments may be given, with whose it is.
pub async fn can_stop(
    context: &Context,
    name: &str,
    in_force: &[(Subject, Persistence)],
) -> Result<StopVerdict, BookieOrderError> {
    // Another may have died since it was last asked.
    context.bookies().probe_afresh().await;
    // A script knows a machine by its name, also after its disk was replaced.
    let now = context.bookies().bookie_view();
    let has_the_name = |id: &&String| {
        !now.is_gone(id) && context.bookies().describe(id).is_some_and(|(record, ..)| record.name == name)
    };
    let id = now.0.keys().find(has_the_name).filter(|_| now.is_gone(name)).map_or(name, String::as_str);
    let (info, bookie_view, Impact { endangered, weakened, .. }) = without(context, id).await?;
    let mut reasons = Vec::new();
    if endangered > 0 {
        reasons.push(format!("{} would have no other sound copy", counted(endangered, "segment")));
    }
    if weakened > 0 {
        reasons
            .push(format!("{} would be short of a second copy as well; wait for repair", counted(weakened, "segment")));
    }
    reasons.extend(unwritable(&now, &bookie_view, in_force));
    let newcomers = bookie_view
        .0
        .keys()
        .filter(|other| *other != id && context.bookies().has_returned_within(other, SETTLING_TIME));
    reasons.extend(newcomers.map(|other| format!("{other} has only just come back")));
    // Stopping one that is down changes nothing.
    reasons.retain(|_| info.answers());
    Ok(StopVerdict { can_stop: reasons.is_empty(), reasons })
}

/// `in_force` is as for [`can_stop`].
pub async fn act(
    context: &Context,
    id: &str,
    action: BookieAction,
    in_force: &[(Subject, Persistence)],
) -> Result<(), BookieOrderError> {
    let (info, bookie_view, impact) = without(context, id).await?;
    let refuse = |reason: String| Err(BookieOrderError::Refused(reason));
    let others = bookie_view
        .0
        .iter()
        .filter(|(other, it)| *other != id && it.lifecycle == BookieLifecycle::Serving && it.health != Health::Lost)
        .count();
    let copies = impact.copies.max(1) as usize;
    let lifecycle = match action {
        BookieAction::Decommission | BookieAction::Recommission if info.lifecycle.is_over() => {
            return refuse(format!("bookie {id} is gone; if its directory still exists, start it on that first"));
        }
        BookieAction::Decommission if others < copies => {
            let needed = counted(copies as u64, "other bookie");
            return refuse(format!("its segments need {needed}, and the cluster has {others}; add one first"));
        }
        BookieAction::Decommission => {
            let now = context.bookies().bookie_view();
            if let Some(reason) = unwritable(&now, &bookie_view, in_force) {
                return refuse(format!("{reason}; add one first, or lower its persistence"));
            } else if let Some(reason) = irreplaceable(&now, others, in_force) {
                return refuse(format!("{reason}; add one first"));
            }
            BookieLifecycle::Leaving
        }
        BookieAction::Recommission => BookieLifecycle::Serving,
        _ if info.answers() => {
            return refuse(format!("bookie {id} is running; decommission it, or stop it first"));
        }
        BookieAction::Retire if impact.endangered > 0 => {
            let segments = counted(impact.endangered, "segment");
            return refuse(format!(
                "{segments} may have no other copy; bring other bookies back, or add --accept-loss"
            ));
        }
        BookieAction::Retire | BookieAction::RetireAcceptingLoss => BookieLifecycle::Retired,
    };
    // It may have been replaced or retired since it was looked at, and then nothing may wait for it again.
    let is_change = |earlier: BookieLifecycle| earlier != lifecycle && (lifecycle.is_over() || !earlier.is_over());
    Ok(set_lifecycle(context, id, false, |earlier| is_change(earlier).then_some(lifecycle)).await?)
}
