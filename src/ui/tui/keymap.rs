//! The table of key bindings. It drives key dispatch, the hint line, the help screen and the key table in the manual.

use super::app::ViewKind;
use crossterm::event::{Event, KeyCode, KeyModifiers};
use itertools::Itertools;

/// The UI state in which a binding applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyContext {
    /// Every view, unless a more specific context binds the key.
    Global,
    View(ViewKind),
    Drill,
    Replay,
    /// A replay, in a view that has no use of its own for the left and right arrow keys.
    ReplayArrows,
    StartScreen,
    AttestDialog,
    InputDialog,
    MenuDialog,
    MessageDialog,
    ScrollDialog,
    SkipDialog,
    QuitDialog,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyAction {
    Submit,
    Cancel,
    Quit,
    MoveVertically(isize),
    MoveHorizontally(isize),
    ScrollLines(isize),
    ScrollToStart,
    ScrollToEnd,
    ShowView(ViewKind),
    CycleView(isize),
    ShowNextSalvage,
    ShowEvidence,
    ShowHelp,
    CopyText,
    ShowPlainText,
    CopyStatus,
    RunCommand,
    Attest,
    SkipTask,
    Override,
    ReopenStep,
    SelectPath,
    AddNote,
    ExportArchive,
    CollectLogs,
    AttachFile,
    ShowHint,
    ShowBriefing,
    ShowDebrief,
    ShowManualOperations,
    Rewind,
    TogglePause,
    CycleSpeed,
    FireInject,
    /// Moves the replay cursor by this number of stops.
    Seek(isize),
}

impl KeyAction {
    /// Whether the action leaves the incident and its files unchanged in a view. A replay allows no other action.
    pub fn is_read_only(self) -> bool {
        use KeyAction::*;
        matches!(self, MoveVertically(_) | MoveHorizontally(_) | ScrollLines(_) | ScrollToStart | ScrollToEnd)
            || matches!(self, ShowView(_) | CycleView(_) | ShowNextSalvage | ShowEvidence | ShowHelp | Seek(_))
            || matches!(self, CopyText | ShowPlainText | CopyStatus | Cancel | Quit)
    }
}

struct KeyBinding {
    context: KeyContext,
    /// Space-separated key names. Key `i` triggers `actions[i % actions.len()]`, so aliases follow the primary keys.
    key_names: &'static str,
    actions: &'static [KeyAction],
    /// The default label on the hint line. Empty if the binding has no hint.
    hint_label: &'static str,
    /// Markdown for the help screen and the manual. Empty if they omit the binding.
    description: &'static str,
}

/// Key names and a label, as shown on the hint line.
pub type KeyHint = (String, &'static str);

#[rustfmt::skip]
const KEYMAP: &[KeyBinding] = {
    use {KeyAction::*, KeyContext::*, ViewKind::*};
    const fn bind_keys(
        context: KeyContext, key_names: &'static str, actions: &'static [KeyAction],
        hint_label: &'static str, description: &'static str,
    ) -> KeyBinding {
        KeyBinding { context, key_names, actions, hint_label, description }
    }
    const VERTICAL_MOVE_ACTIONS: &[KeyAction] = &[MoveVertically(-1), MoveVertically(1)];
    const PAGE_SCROLL_ACTIONS: &[KeyAction] = &[ScrollLines(-10), ScrollLines(10)];
    const SHOW_VIEW_ACTIONS: &[KeyAction] = &[
        ShowView(Guide), ShowView(Findings), ShowView(Nodes), ShowView(Links),
        ShowView(Timeline), ShowView(Fences), ShowView(Evidence), ShowView(Salvage),
    ];
    &[
        bind_keys(Drill, "h", &[ShowHint], "hint", "Show the next hint"),
        bind_keys(Drill, "B", &[ShowBriefing], "", "Show the briefing again"),
        bind_keys(Drill, "D", &[ShowDebrief], "", "Show the debrief so far"),
        bind_keys(Drill, "d", &[ShowManualOperations], "deviate", "Run an operation that is not in the runbook"),
        bind_keys(Drill, "r", &[Rewind], "rewind", "Rewind to just before the last decision"),
        bind_keys(Drill, "space", &[TogglePause], "pause", "Pause or resume the simulated clock"),
        bind_keys(Drill, "+", &[CycleSpeed], "fast", "Change the speed of the simulated clock"),
        bind_keys(Drill, "i", &[FireInject], "inject", "Fire the next inject now"),

        bind_keys(ReplayArrows, "← →", &[Seek(-1), Seek(1)], "seek", "Seek back or forward. A replay is read-only"),
        bind_keys(Replay, ", .", &[Seek(-1), Seek(1)], "seek", "Seek back or forward, in any view"),
        bind_keys(Replay, "space", &[Seek(1)], "", "Seek forward"),
        bind_keys(Replay, "< >", &[Seek(-10), Seek(10)], "ten", "Seek back or forward by ten"),
        bind_keys(Replay, "[ ]", &[Seek(isize::MIN), Seek(isize::MAX)], "ends", "Seek to the start or the end"),

        bind_keys(View(Guide), "enter", &[Submit], "continue", "Continue, attest, run or choose, as the task requires"),
        bind_keys(View(Guide), "x", &[RunCommand], "run again", "Run the command (needs `--execute`)"),
        bind_keys(View(Guide), "a", &[Attest], "done by hand", "Attest a manual action, or accept outstanding data"),
        bind_keys(View(Guide), "s", &[SkipTask], "skip", "Skip an optional task"),
        bind_keys(View(Guide), "o", &[Override], "override", "Override a gate, or stop waiting for a running command"),
        bind_keys(View(Guide), "8", &[ShowView(Salvage)], "records", ""),
        bind_keys(View(Findings), "enter", &[ShowEvidence], "raw replies", ""),
        bind_keys(View(Nodes), "enter", &[ShowEvidence], "raw replies", ""),
        bind_keys(View(Salvage), "enter", &[ShowNextSalvage], "", ""),

        bind_keys(Global, "y", &[CopyText], "copy", "Copy the command or the selection (OSC 52)"),
        bind_keys(Global, "v", &[ShowPlainText], "", "Show that text without borders, to select with the mouse"),
        bind_keys(Global, "b", &[ReopenStep], "back", "Go back to a step"),
        bind_keys(Global, "p", &[SelectPath], "path", "Take another verdict's path"),
        bind_keys(Global, "n", &[AddNote], "note", "Add a note to the timeline"),
        bind_keys(Global, "u", &[CopyStatus], "status update", "Copy a status update for the incident channel"),
        bind_keys(Global, "w", &[ExportArchive], "", "Write the archive now"),
        bind_keys(Global, "l", &[CollectLogs], "collect logs", "Collect the nodes' logs"),
        bind_keys(Global, "A", &[AttachFile], "attach", "Attach a file or a colleague's archive"),
        bind_keys(Global, "f", &[ShowView(Findings)], "", "Show the findings"),
        bind_keys(Global, "e", &[ShowEvidence], "evidence", "Show the raw replies for the selected finding or node"),
        bind_keys(Global, "1 2 3 4 5 6 7 8", SHOW_VIEW_ACTIONS, "", "Show a view by its position in the tab bar"),
        bind_keys(Global, "tab", &[CycleView(1)], "view", "Show the next view"),
        bind_keys(Global, "shift-tab", &[CycleView(-1)], "", "Show the previous view"),
        bind_keys(Global, "esc", &[Cancel], "guide", "Return to the guide, or close the raw replies"),
        bind_keys(Global, "↑ ↓ k j", VERTICAL_MOVE_ACTIONS, "scroll", "Scroll, or move the selection"),
        bind_keys(Global, "← →", &[MoveHorizontally(-1), MoveHorizontally(1)], "pick", "Pick a side, reply or record"),
        bind_keys(Global, "pgup pgdn", PAGE_SCROLL_ACTIONS, "", "Scroll by ten lines"),
        bind_keys(Global, "home end", &[ScrollToStart, ScrollToEnd], "", "Scroll to the start or the end"),
        bind_keys(Global, "?", &[ShowHelp], "help", "Show the help screen"),
        bind_keys(Global, "q", &[Quit], "quit", "Quit. `quorate resume` continues a real incident"),

        bind_keys(StartScreen, "↑ ↓ shift-tab tab", VERTICAL_MOVE_ACTIONS, "pick", ""),
        bind_keys(StartScreen, "enter", &[Submit], "start", ""),
        bind_keys(StartScreen, "esc", &[Cancel], "quit", ""),
        bind_keys(StartScreen, "q", &[Quit], "", ""),

        bind_keys(AttestDialog, "a", &[Attest], "I attest", ""),
        bind_keys(AttestDialog, "y", &[CopyText], "copy", ""),
        bind_keys(AttestDialog, "v", &[ShowPlainText], "plain", ""),
        bind_keys(AttestDialog, "esc", &[Cancel], "not yet", ""),
        bind_keys(InputDialog, "enter", &[Submit], "record", ""),
        bind_keys(InputDialog, "esc", &[Cancel], "cancel", ""),
        bind_keys(MenuDialog, "↑ ↓ k j", VERTICAL_MOVE_ACTIONS, "pick", ""),
        bind_keys(MenuDialog, "enter", &[Submit], "choose", ""),
        bind_keys(MenuDialog, "esc", &[Cancel], "cancel", ""),
        bind_keys(MessageDialog, "enter", &[Cancel], "go on", ""),
        bind_keys(ScrollDialog, "↑ ↓ k j", VERTICAL_MOVE_ACTIONS, "scroll", ""),
        bind_keys(ScrollDialog, "pgup pgdn", PAGE_SCROLL_ACTIONS, "", ""),
        bind_keys(ScrollDialog, "esc", &[Cancel], "close", ""),
        bind_keys(SkipDialog, "s", &[SkipTask], "it was not done", ""),
        bind_keys(SkipDialog, "esc", &[Cancel], "go back", ""),
        bind_keys(QuitDialog, "q", &[Quit], "quit anyway", ""),
        bind_keys(QuitDialog, "esc", &[Cancel], "stay", ""),
    ]
};

impl KeyBinding {
    /// The hint for the primary keys. `label` replaces the default label.
    fn format_hint(&self, label: Option<&'static str>) -> KeyHint {
        // Pairs such as `↑↓` need no separator, but `,.` is illegible.
        let separator = if self.key_names.starts_with(',') { " " } else { "" };
        (self.key_names.split(' ').take(self.actions.len()).join(separator), label.unwrap_or(self.hint_label))
    }
}

/// The name of `key` in `KEYMAP`.
fn format_key(key: KeyCode) -> Option<String> {
    let key_name = match key {
        KeyCode::Char(' ') => "space",
        KeyCode::Char(character) => return character.is_ascii().then(|| character.into()),
        KeyCode::Enter => "enter",
        KeyCode::Esc => "esc",
        KeyCode::Tab => "tab",
        KeyCode::BackTab => "shift-tab",
        KeyCode::Up => "↑",
        KeyCode::Down => "↓",
        KeyCode::Left => "←",
        KeyCode::Right => "→",
        KeyCode::PageUp => "pgup",
        KeyCode::PageDown => "pgdn",
        KeyCode::Home => "home",
        KeyCode::End => "end",
        _ => return None,
    };
    Some(key_name.into())
}

/// The bindings of `contexts`, in order of precedence: an earlier context shadows a later one.
fn list_bindings(contexts: &[KeyContext]) -> impl Iterator<Item = &'static KeyBinding> {
    contexts.iter().flat_map(|context| KEYMAP.iter().filter(move |binding| binding.context == *context))
}

/// The action that `event` triggers in `contexts`, if it is the press of a bound key. Modifiers are ignored.
pub fn resolve_action(contexts: &[KeyContext], event: &Event) -> Option<KeyAction> {
    let key_name = format_key(event.as_key_press_event()?.code)?;
    list_bindings(contexts).find_map(|binding| {
        binding
            .key_names
            .split(' ')
            .position(|key| key == key_name)
            .map(|index| binding.actions[index % binding.actions.len()])
    })
}

/// Whether `event` is Ctrl-C, which raw mode delivers as a key press instead of SIGINT.
pub fn is_interrupt(event: &Event) -> bool {
    event
        .as_key_press_event()
        .is_some_and(|key| (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL))
}

/// The hint of the binding in `contexts` whose first action is `action`. `label` replaces its default label.
pub fn find_hint(contexts: &[KeyContext], action: KeyAction, label: Option<&'static str>) -> Option<KeyHint> {
    list_bindings(contexts).find(|binding| binding.actions[0] == action).map(|binding| binding.format_hint(label))
}

pub fn list_global_hints(actions: &[KeyAction]) -> Vec<KeyHint> {
    actions.iter().filter_map(|action| find_hint(&[KeyContext::Global], *action, None)).collect()
}

/// Every hint of `context`. `label_overrides` replaces the labels of some actions; an empty label hides the hint.
pub fn list_hints(context: KeyContext, label_overrides: &[(KeyAction, &'static str)]) -> Vec<KeyHint> {
    let find_label = |action| label_overrides.iter().find(|entry| entry.0 == action).map(|entry| entry.1);
    list_bindings(&[context])
        .map(|binding| binding.format_hint(find_label(binding.actions[0])))
        .filter(|(_, label)| !label.is_empty())
        .collect()
}

/// The key names and the description of each documented binding in `contexts`. A run of digits becomes a range.
pub fn list_help_rows(contexts: &[KeyContext]) -> impl Iterator<Item = (Vec<String>, &'static str)> {
    list_bindings(contexts).filter(|binding| !binding.description.is_empty()).map(|binding| {
        let keys = match binding.key_names.split(' ').collect_vec()[..] {
            [first_key @ "1", .., last_key] => vec![format!("{first_key}-{last_key}")],
            ref keys => keys.iter().map(ToString::to_string).collect(),
        };
        (keys, binding.description)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binds_each_key_once_per_context() {
        let bound_keys = KEYMAP
            .iter()
            .flat_map(|binding| binding.key_names.split(' ').map(|key| format!("{:?} {key}", binding.context)));
        assert_eq!(bound_keys.duplicates().collect_vec(), Vec::<String>::new());
    }

    #[test]
    fn resolves_every_key_name_to_its_action() {
        use KeyCode::*;
        let special_keys = [Enter, Esc, Tab, BackTab, Up, Down, Left, Right, PageUp, PageDown, Home, End];
        let key_codes = (' '..='~').map(Char).chain(special_keys).collect_vec();
        for binding in KEYMAP {
            assert!(
                binding.key_names.split(' ').count().is_multiple_of(binding.actions.len()),
                "{}",
                binding.key_names
            );
            for (key_name, expected_action) in binding.key_names.split(' ').zip(binding.actions.iter().cycle()) {
                let key = key_codes.iter().find(|key| format_key(**key).as_deref() == Some(key_name)).expect(key_name);
                assert_eq!(resolve_action(&[binding.context], &Event::Key((*key).into())), Some(*expected_action));
            }
        }
    }

    #[test]
    fn matches_key_table_in_manual() {
        let (_, section) = include_str!("../../../docs/incident.md").split_once("<!-- keymap -->").unwrap();
        let actual_table = section.split_once("<!-- /keymap -->").unwrap().0;
        let table_rows = list_help_rows(&[KeyContext::View(ViewKind::Guide), KeyContext::Global])
            .map(|(keys, description)| format!("| `{}` | {description} |\n", keys.join("`, `")))
            .join("");
        let expected_table = format!("| Key | Action |\n|---|---|\n{table_rows}");
        assert!(
            actual_table.trim() == expected_table.trim(),
            "replace the key table in docs/incident.md with:\n{expected_table}"
        );
    }
}
