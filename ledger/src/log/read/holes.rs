//! Lets a new owner read on past entries that no bookie has any more.

use crate::LedgerError;
use crate::log::core::LogCore;
use crate::segment::Survey;

/// The next entry that has a copy, if it is certain that `sequence` has none. A lost entry must not keep a topic closed.
pub(crate) async fn after_hole(core: &mut LogCore, sequence: u64) -> Result<Option<u64>, LedgerError> {
    let Some(record) = core.segments().holding(sequence).filter(|it| !it.is_cold()).cloned() else { return Ok(None) };
    let survey = Survey::take(core.context().bookies(), core.id(), &record, core.floor()).await?;
    let (entry, end) = (record.first_live(sequence - 1), record.last.map_or(0, |it| record.first_live(it.sequence)));
    let hole = survey.holes(end).into_iter().find(|hole| hole.contains(&entry));
    Ok(hole.filter(|_| survey.silent().is_empty() || survey.is_final()).map(|hole| record.sequence_of(hole.end)))
}
