//! Selects the key hints for the bottom line: only the actions that are available in the current state.

use super::{
    app::{TuiApp, ViewKind},
    job_keys::{EnterAction, build_acceptance_menu, get_enter_action},
    keymap::{self, KeyAction, KeyAction::*, KeyHint},
};
use crate::{
    engine::incident::{Job, JobKind, JobPhase},
    model::diagnosis::Verdict,
};

/// An action to show a hint for, and a label if the keymap's default does not suit the current state.
type HintRequest = (KeyAction, Option<&'static str>);

impl TuiApp {
    /// The hints in order of priority, because the footer drops trailing hints that do not fit.
    pub(super) fn list_key_hints(&self) -> Vec<KeyHint> {
        let (session, key_contexts) = (self.get_session(), self.list_key_contexts());
        let find_hint = |(action, label): HintRequest| keymap::find_hint(&key_contexts, action, label);
        if self.replay_cursor.is_some() {
            let seek_hints = [-1, -10, isize::MIN].into_iter().filter_map(|offset| find_hint((Seek(offset), None)));
            return seek_hints.chain(keymap::list_global_hints(&[CycleView(1), ShowEvidence])).collect();
        }
        let (scroll_hint, select_hint) = ((MoveVertically(-1), None), (MoveVertically(-1), Some("select")));
        let (copy_hint, cancel_hint) = ((CopyText, None), (Cancel, None));
        let mut hints = Vec::new();
        let hint_requests = match (self.view, &session.current_job) {
            (ViewKind::Guide, Some(job)) => {
                if get_enter_action(job) == EnterAction::Wait && job.blockers.is_empty() {
                    let is_paused = self.drill_controls.as_ref().is_some_and(|controls| controls.is_paused);
                    hints.push(("…".into(), if is_paused { "paused: press space" } else { "watching" }));
                }
                self.list_job_hints(job)
            }
            (ViewKind::Guide, None) if session.incident.outcome.is_some() => vec![scroll_hint],
            (ViewKind::Guide, None) | (ViewKind::Links, _) => Vec::new(),
            (ViewKind::Findings | ViewKind::Nodes, _) => vec![select_hint, (ShowEvidence, None), cancel_hint],
            (ViewKind::Fences, _) => vec![select_hint, (CopyText, Some("copy undo")), cancel_hint],
            (ViewKind::Timeline, _) => {
                vec![scroll_hint, (CollectLogs, None), (AttachFile, None), copy_hint, cancel_hint]
            }
            (ViewKind::Salvage, _) => vec![(MoveHorizontally(-1), Some("record")), scroll_hint, copy_hint, cancel_hint],
            (ViewKind::Evidence, _) => {
                vec![(MoveHorizontally(-1), Some("reply")), scroll_hint, copy_hint, (Cancel, Some("back"))]
            }
        };
        hints.extend(hint_requests.into_iter().filter_map(find_hint));
        hints.extend(keymap::list_global_hints(&[CycleView(1), AddNote, ShowEvidence, CopyStatus]));
        hints
    }

    fn list_job_hints(&self, job: &Job) -> Vec<HintRequest> {
        let enter_action = get_enter_action(job);
        let enter_label = match enter_action {
            EnterAction::Continue if matches!(job.kind, JobKind::Close(_)) => Some("close"),
            EnterAction::Continue | EnterAction::Wait => None,
            EnterAction::Choose => Some("choose"),
            EnterAction::Attest => Some("attest"),
            EnterAction::Run if job.confirmation_text.is_empty() => Some("do it"),
            EnterAction::Run => Some("run"),
            EnterAction::Answer => Some("answer"),
        };
        let (is_waiting, is_runnable) = (enter_action == EnterAction::Wait, enter_action == EnterAction::Run);
        let is_running = job.phase == JobPhase::Running;
        let is_blocked = !job.blockers.is_empty() || is_waiting && job.phase != JobPhase::Checking;
        let selection_action = if self.is_list_selection_active() { MoveVertically(-1) } else { MoveHorizontally(-1) };
        [
            (enter_action == EnterAction::Choose, selection_action, Some("pick")),
            (!is_waiting, Submit, enter_label),
            (build_acceptance_menu(job).is_some(), Attest, Some("accept outstanding data")),
            (is_runnable && job.can_confirm() && self.drill_controls.is_none(), Attest, None),
            (!is_runnable && job.can_run() && !job.is_observed() && !job.can_confirm(), RunCommand, None),
            (self.get_clipboard_text().is_some_and(|text| !text.is_empty()), CopyText, None),
            (job.has_differences, ShowView(ViewKind::Salvage), None),
            (job.is_optional, SkipTask, None),
            (is_blocked || is_running, Override, is_running.then_some("stop waiting")),
            (!job.blockers.is_empty(), ReopenStep, None),
            (self.get_session().incident.path == Some(Verdict::Unknown), SelectPath, None),
        ]
        .into_iter()
        .filter_map(|(is_available, action, label)| is_available.then_some((action, label)))
        .collect()
    }
}
