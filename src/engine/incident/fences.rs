//! Counts and lists the fences that have not been lifted.

use super::{Incident, IncidentEvaluator};
use crate::{
    model::event::Fence,
    util::{redact::MASK, text::format_count},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FenceState {
    /// The fence command was displayed or run, and its checks have not passed.
    Unconfirmed,
    /// Every check of the fence action was observed or attested.
    Confirmed,
}

impl FenceState {
    pub fn get_label(self) -> &'static str {
        match self {
            Self::Unconfirmed => "shown, may be up",
            Self::Confirmed => "confirmed up",
        }
    }
}

impl Incident {
    pub fn get_fence_state(&self, index: usize) -> FenceState {
        if self.confirmed_fence_indices.contains(&index) { FenceState::Confirmed } else { FenceState::Unconfirmed }
    }

    pub fn list_fences_by_state(&self, state: FenceState) -> impl Iterator<Item = &Fence> {
        self.list_open_fences().filter(move |(index, _)| self.get_fence_state(*index) == state).map(|(_, fence)| fence)
    }

    /// One phrase for each state that has a fence, such as "2 fences up" and "1 may be up".
    pub fn format_fence_counts(&self) -> Vec<String> {
        let [confirmed_count, unconfirmed_count] =
            [FenceState::Confirmed, FenceState::Unconfirmed].map(|state| self.list_fences_by_state(state).count());
        let confirmed_text =
            (confirmed_count > 0).then(|| format!("{} up", format_count(confirmed_count, "fence", "fences")));
        let unconfirmed_text = (unconfirmed_count > 0).then(|| format!("{unconfirmed_count} may be up"));
        confirmed_text.into_iter().chain(unconfirmed_text).collect()
    }
}

impl IncidentEvaluator<'_> {
    /// The unmasked undo command of the fence at `index`, rendered from the current state.
    pub fn render_fence_undo(&self, index: usize) -> Option<String> {
        let (fence, action) = self.get_fence(index)?;
        Some(self.render_undo_command(action, &fence.subject, &fence.job_timestamp).ok()??.text)
    }
}

impl Fence {
    pub fn is_undo_masked(&self) -> bool {
        self.undo_command.contains(MASK)
    }
}
