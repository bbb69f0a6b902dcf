//! What a log has hidden and can still give back: the entries after its floor, up to its fence.

use geminga_wire::clock::Millis;
use prost::Message;

use crate::records::Mark;

/// Fence moves within this share of the window are erased together, with the last of them.
const STEPS_PER_WINDOW: u64 = 256;

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct UndoStep {
    #[prost(message, required, tag = 1)]
    pub(crate) through: Mark,
    #[prost(uint64, tag = 2)]
    pub(crate) hidden_at: Millis,
}

/// All steps but the last, which is the fence. So a busy log seldom writes it.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct EarlierSteps {
    #[prost(message, repeated, tag = 1)]
    pub(crate) steps: Vec<UndoStep>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Undoable {
    floor: Option<Mark>,
    /// Oldest first. There are some just if there is a floor.
    steps: Vec<UndoStep>,
}

impl Undoable {
    pub(crate) fn load(floor: Option<Mark>, EarlierSteps { mut steps }: EarlierSteps, last: UndoStep) -> Self {
        steps.push(last);
        steps.retain(|step| floor.is_some_and(|floor| step.through.stamp.sequence > floor.stamp.sequence));
        Self { floor: floor.filter(|_| !steps.is_empty()), steps }
    }

    pub(crate) fn floor(&self) -> Option<Mark> {
        self.floor
    }

    pub(crate) fn steps(&self) -> &[UndoStep] {
        &self.steps
    }

    pub(crate) fn earlier(&self) -> &[UndoStep] {
        self.steps.split_last().map_or(&[], |(_, earlier)| earlier)
    }

    /// The fence rises from `from`. Without a `window`, the new step is merged with none.
    pub(crate) fn add(&mut self, from: Mark, step: UndoStep, window: Millis) {
        self.floor.get_or_insert(from);
        let slot = |step: &UndoStep| step.hidden_at.checked_div(window.div_ceil(STEPS_PER_WINDOW));
        self.steps.pop_if(|last| slot(last).is_some() && slot(last) == slot(&step));
        // Only a window that keeps changing makes so many. A merged step goes later, never sooner.
        if self.steps.len() > 2 * STEPS_PER_WINDOW as usize {
            self.steps = self.steps.chunks(2).filter_map(<[_]>::last).copied().collect();
        }
        self.steps.push(step);
    }

    pub(crate) fn date_back_to(&mut self, now: Millis) {
        self.steps.iter_mut().for_each(|step| step.hidden_at = step.hidden_at.min(now));
    }

    pub(crate) fn give_up_through(&mut self, through: Mark) {
        self.steps.retain(|step| step.through.stamp.sequence > through.stamp.sequence);
        self.floor = self.floor.map(|floor| floor.later(through)).filter(|_| !self.steps.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Stamp;
    use crate::records::Place;

    fn mark(sequence: u64) -> Mark {
        Mark { stamp: Stamp { sequence, ..Stamp::default() }, place: Place { segment: 1, entry: sequence } }
    }

    #[test]
    fn nothing_is_due_early_or_much_too_late_and_the_steps_are_bounded() {
        let (window, mut random, mut undoable, mut now) =
            (256_000, fastrand::Rng::with_seed(1), Undoable::default(), 0);
        let mut hidden_at = Vec::new();
        for sequence in 1..=5000 {
            now += random.u64(..600);
            hidden_at.push(now);
            undoable.add(mark(sequence - 1), UndoStep { through: mark(sequence), hidden_at: now }, window);
            if let Some(due) = undoable.steps().iter().rfind(|step| step.hidden_at + window <= now).copied() {
                undoable.give_up_through(due.through);
            }
            let (gone, kept) = hidden_at.split_at(undoable.floor().unwrap().stamp.sequence as usize);
            assert!(gone.last().is_none_or(|at| at + window <= now));
            assert!(kept[0] + window + window / STEPS_PER_WINDOW > now);
            assert!(undoable.steps().len() <= 258);
        }
        undoable.give_up_through(mark(5000));
        assert_eq!(undoable, Undoable::default());
    }
}
