//! Runs the binary in a pseudo-terminal, and operates it using only the screen contents.

use base64::Engine;
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};
use std::{
    io::{Read, Write},
    sync::{Arc, Mutex},
    thread::sleep,
    time::{Duration, Instant},
};
use strum::VariantArray;

const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Terminal {
    child: Box<dyn Child + Send + Sync>,
    pty: Box<dyn MasterPty + Send>,
    input_writer: Box<dyn Write + Send>,
    output: Arc<Mutex<(vt100::Parser, Vec<u8>)>>,
}

fn build_pty_size(column_count: u16, row_count: u16) -> PtySize {
    PtySize { rows: row_count, cols: column_count, pixel_width: 0, pixel_height: 0 }
}

impl Terminal {
    /// Runs `argv` in an 80x24 pseudo-terminal.
    pub fn spawn_process(argv: &[&str], environment: &[(&str, &str)]) -> Self {
        let pty_pair = native_pty_system().openpty(build_pty_size(80, 24)).unwrap();
        let mut command = CommandBuilder::from_argv(argv.iter().map(Into::into).collect());
        // The default working directory is $HOME, which may not exist for a build user.
        command.cwd(std::env::temp_dir());
        command.env("TERM", "xterm-256color");
        command.env_remove("NO_COLOR");
        environment.iter().for_each(|(name, value)| command.env(name, value));
        let child = pty_pair.slave.spawn_command(command).unwrap();
        let output = Arc::new(Mutex::new((vt100::Parser::default(), Vec::new())));
        let (mut reader, shared_output) = (pty_pair.master.try_clone_reader().unwrap(), output.clone());
        std::thread::spawn(move || {
            let (mut buffer, mut processed_length) = ([0; 1 << 16], 0);
            while let Ok(byte_count @ 1..) = reader.read(&mut buffer) {
                let (parser, bytes) = &mut *shared_output.lock().unwrap();
                bytes.extend(&buffer[..byte_count]);
                // Like a real terminal, render a synchronized frame (mode 2026) only after its end sequence.
                let find_last_sequence = |sequence: &[u8]| {
                    bytes[processed_length..].windows(sequence.len()).rposition(|window| window == sequence)
                };
                let end_offset = find_last_sequence(b"\x1b[?2026h")
                    .filter(|&frame_start| Some(frame_start) > find_last_sequence(b"\x1b[?2026l"))
                    .map_or(bytes.len(), |frame_start| processed_length + frame_start);
                parser.process(&bytes[processed_length..end_offset]);
                processed_length = end_offset;
            }
        });
        Self { child, input_writer: pty_pair.master.take_writer().unwrap(), pty: pty_pair.master, output }
    }

    pub fn read_screen(&self) -> String {
        self.output.lock().unwrap().0.screen().contents()
    }

    /// Returns the program's entire output, including escape sequences.
    pub fn read_raw_output(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap().1).into()
    }

    pub fn is_terminal_mode_restored(&self) -> bool {
        let output = self.output.lock().unwrap();
        let (screen, is_canonical_mode) =
            (output.0.screen(), format!("{:?}", self.pty.get_termios().unwrap().local_flags).contains("ICANON"));
        !screen.alternate_screen() && !screen.hide_cursor() && !screen.bracketed_paste() && is_canonical_mode
    }

    pub fn is_echo_enabled(&self) -> bool {
        format!("{:?}", self.pty.get_termios().unwrap().local_flags).split([' ', '(', ')']).any(|flag| flag == "ECHO")
    }

    pub fn get_pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn send_keys(&mut self, keys: &str) {
        self.input_writer.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize_screen(&mut self, column_count: u16, row_count: u16) {
        let count_frames = |terminal: &Self| terminal.read_raw_output().matches("\x1b[?2026l").count();
        self.pty.resize(build_pty_size(column_count, row_count)).unwrap();
        // Wait for two frames, because the first may have started before the resize.
        let initial_frame_count = count_frames(self);
        self.wait_until("two frames", |_| (count_frames(self) > initial_frame_count + 1).then_some(()));
    }

    #[track_caller]
    pub fn wait_until<T>(&self, description: &str, mut predicate: impl FnMut(&str) -> Option<T>) -> T {
        let started_at = Instant::now();
        loop {
            let screen = self.read_screen();
            if let Some(value) = predicate(&screen) {
                return value;
            }
            assert!(started_at.elapsed() < TIMEOUT, "timed out waiting for {description}:\n{screen}");
            sleep(POLL_INTERVAL);
        }
    }

    #[track_caller]
    pub fn wait_for_text(&self, text: &str) -> &Self {
        self.wait_until(text, |screen| screen.contains(text).then_some(()));
        self
    }

    pub fn send_signal(&self, signal_name: &str) {
        super::run_command(
            std::process::Command::new("sh").args(["-c", &format!("kill -{signal_name} {}", self.get_pid())]),
        )
        .expect_output(0, "");
    }

    pub fn wait_for_exit(&mut self) -> u32 {
        self.child.wait().unwrap().exit_code()
    }

    /// Presses the copy key, and returns what reached the clipboard through OSC 52.
    pub fn copy_to_clipboard(&mut self) -> String {
        let initial_copy_count = self.read_raw_output().matches("\x1b]52;").count();
        self.send_keys("y");
        let base64_text = self.wait_until("a clipboard write", |_| {
            Some(
                self.read_raw_output()
                    .split("\x1b]52;c;")
                    .nth(initial_copy_count + 1)?
                    .split_once('\x1b')?
                    .0
                    .to_owned(),
            )
        });
        String::from_utf8(base64::engine::general_purpose::STANDARD.decode(base64_text).unwrap()).unwrap()
    }

    fn read_panel_text(&self) -> String {
        Self::extract_panel_text(&self.read_screen())
    }

    /// Returns the text of the dialog or task panel as one line without borders, so that wrapped text can be matched.
    fn extract_panel_text(screen: &str) -> String {
        let is_dialog = screen.contains('┏');
        let extract_column = |line: &str| {
            line.split(if is_dialog { '┃' } else { '│' }).nth(if is_dialog { 1 } else { 2 }).map(str::to_owned)
        };
        screen
            .lines()
            .filter_map(extract_column)
            .collect::<Vec<_>>()
            .join(" ")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Presses Enter, and waits up to 3 seconds for the screen to change.
    fn confirm_task(&mut self) {
        let get_screen_state = |screen: &str| {
            (screen.contains('┏'), screen.lines().skip(2).take(2).chain(screen.lines().skip(23)).collect::<String>())
        };
        let (initial_state, started_at) = (get_screen_state(&self.read_screen()), Instant::now());
        self.send_keys("\r");
        // Consecutive tasks can render identically, so a timeout is not a failure.
        while get_screen_state(&self.read_screen()) == initial_state && started_at.elapsed() < Duration::from_secs(3) {
            sleep(POLL_INTERVAL);
        }
    }

    fn close_dialog(&mut self, keys: &str) {
        self.send_keys(keys);
        self.wait_until("the dialog to close", |screen| (!screen.contains('┏')).then_some(()));
    }

    /// Sends `keys` to the dialog. If it rejects them because the incident's state has changed, cancels the dialog.
    fn submit_dialog(&mut self, keys: &str) {
        const REJECTION_MESSAGES: [&str; 3] = ["has changed", "cannot run this now", "Wait for the command"];
        self.send_keys(keys);
        let is_input_rejected = self.wait_until("the dialog to close", |screen| match screen.contains('┏') {
            true => REJECTION_MESSAGES
                .iter()
                .any(|message| Self::extract_panel_text(screen).contains(message))
                .then_some(true),
            false => Some(false),
        });
        if is_input_rejected {
            self.close_dialog("\x03");
        }
    }

    /// Moves the selection with `keys`, confirms it, and enters a reason.
    pub fn select_option(&mut self, keys: &str) {
        self.send_keys(&format!("{keys}\r"));
        self.wait_for_text("enter record");
        self.close_dialog("It is known\r");
    }

    pub fn select_path(&mut self, path: &str) {
        self.send_keys("p");
        self.wait_for_text("Take another path");
        let index =
            quorate::model::diagnosis::Verdict::VARIANTS.iter().position(|verdict| verdict.as_str() == path).unwrap();
        self.send_keys(&format!("{}{}\r", "k".repeat(8), "j".repeat(index)));
        self.wait_for_text("enter record");
        self.close_dialog("I know better\r");
    }

    /// Follows the `partitioned` path until it is blocked with `warning`, then returns to the `split-brain` path.
    pub fn assert_heal_blocked(&mut self, expected_warning: &str, run_shell: impl FnMut(Option<&str>, &str) -> String) {
        self.wait_for_text("SPLIT BRAIN");
        self.select_path("partitioned");
        self.follow_runbook("BLOCKED", run_shell);
        assert!(
            self.read_panel_text().contains(expected_warning) && !self.read_screen().contains("enter "),
            "{}",
            self.read_screen()
        );
        self.select_path("split-brain");
    }

    /// Follows the key hints, with no override, until `expected_text` is on the screen.
    /// `run_shell(node, command)` runs a copied command on `node`, or locally if `None`, and returns its output.
    pub fn follow_runbook(&mut self, expected_text: &str, mut run_shell: impl FnMut(Option<&str>, &str) -> String) {
        let (mut executed_tasks, mut last_progress_at) = (Vec::new(), Instant::now());
        let mut last_command = None;
        let parse_node_name = |panel_text: &str, prefix: &str| {
            Some(panel_text.split_once(prefix)?.1.split(' ').next()?.trim_end_matches(['.', ',']).to_owned())
        };
        loop {
            let screen = self.read_screen();
            let panel_text = Self::extract_panel_text(&screen);
            let key_hints = screen.lines().nth(23).unwrap_or_default();
            let has_key_hint = |hint: &str| key_hints.contains(hint);
            if screen.contains(expected_text) {
                return;
            }
            assert!(last_progress_at.elapsed() < 2 * TIMEOUT, "timed out waiting for runbook progress:\n{screen}");
            if let Some(confirmation_text) = panel_text
                .split_once("Type ")
                .and_then(|(_, suffix)| suffix.split_once(" to run it:"))
                .map(|(confirmation_text, _)| confirmation_text)
            {
                self.submit_dialog(&format!("{confirmation_text}\r"));
            } else if screen.contains("enter record") {
                self.submit_dialog("It holds the votes\r");
            } else if screen.contains("a I attest") {
                if let Some(expected_output) = panel_text
                    .split_once("It must print \"")
                    .and_then(|(_, suffix)| suffix.split_once('"'))
                    .map(|(text, _)| text)
                {
                    let (check_command, node_name) =
                        (self.copy_to_clipboard(), parse_node_name(&panel_text, "run this on "));
                    self.wait_until(&check_command, |_| {
                        (run_shell(node_name.as_deref(), &check_command).trim() == expected_output).then_some(())
                    });
                }
                self.close_dialog("a");
            } else if screen.contains("read-only")
                && has_key_hint("y copy")
                && panel_text.contains("Run ")
                && !executed_tasks.contains(&panel_text.split("Run ").next().map(str::to_owned))
            {
                executed_tasks.push(panel_text.split("Run ").next().map(str::to_owned));
                // The text above a command is truncated differently when a banner or a check changes height.
                let (node_name, command) = (parse_node_name(&panel_text, "Run on "), self.copy_to_clipboard());
                if last_command.replace((node_name.clone(), command.clone())) != last_command {
                    run_shell(node_name.as_deref(), &command);
                }
            } else if panel_text.contains("nothing was run") && has_key_hint("x run again") {
                self.send_keys("x");
                self.wait_for_text("to run it");
            } else if has_key_hint("↑↓ pick") && !panel_text.contains('▶') {
                self.send_keys("j");
                self.wait_until("a selection", |_| self.read_panel_text().contains('▶').then_some(()));
            } else if has_key_hint("enter ") {
                self.confirm_task();
            } else {
                sleep(POLL_INTERVAL);
                continue;
            }
            last_progress_at = Instant::now();
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.child.kill();
        }
    }
}
