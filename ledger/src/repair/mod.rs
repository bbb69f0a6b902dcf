//! Keeps Qw sound copies of every sealed segment. A log's owner does the work, so it is ordered with deletion.

mod copy;
mod plan;
mod throttle;

pub(crate) use copy::{Job, RepairError};
pub(crate) use plan::{Chore, Task, may_be_unreadable, next_chore, unsound_members};
pub(crate) use throttle::Throttle;
