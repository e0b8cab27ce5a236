//! Puts the terminal in raw mode, and restores it on exit, on a panic and on a termination signal.

use super::app::TerminalRequest;
use anyhow::ensure;
use crossterm::{
    clipboard::CopyToClipboard,
    cursor::{MoveTo, Show},
    event::{DisableBracketedPaste, EnableBracketedPaste, Event, EventStream},
    execute, queue,
    style::Print,
    terminal::{
        BeginSynchronizedUpdate, Clear, ClearType, EndSynchronizedUpdate, EnterAlternateScreen, LeaveAlternateScreen,
        disable_raw_mode, enable_raw_mode,
    },
};
use futures_util::StreamExt;
use ratatui::{DefaultTerminal, Frame, Terminal, backend::CrosstermBackend, style::Color};
use std::{
    io::{self, IsTerminal, stdout},
    mem::ManuallyDrop,
};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub fn require_terminal() -> anyhow::Result<()> {
    ensure!(
        io::stdin().is_terminal()
            && stdout().is_terminal()
            && !std::env::var("TERM").is_ok_and(|terminal_type| terminal_type == "dumb"),
        "this needs a terminal. Over SSH, use `ssh -t`; in a script, use `quorate diagnose` or `quorate collect`"
    );
    Ok(())
}

pub struct TerminalScreen {
    /// Never dropped, because its `Drop` implementation panics if the terminal has been closed.
    terminal: ManuallyDrop<DefaultTerminal>,
    has_color: bool,
    is_plain_text_mode: bool,
    event_stream: EventStream,
    /// SIGHUP, SIGTERM and SIGINT.
    signals: [Signal; 3],
}

fn restore_terminal() {
    let _ = disable_raw_mode();
    let _ = execute!(stdout(), EndSynchronizedUpdate, DisableBracketedPaste, LeaveAlternateScreen, Show);
}

impl TerminalScreen {
    pub fn enter_raw_mode() -> io::Result<Self> {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic_info| {
            restore_terminal();
            previous_hook(panic_info);
        }));
        let terminal = ManuallyDrop::new(Terminal::new(CrosstermBackend::new(stdout()))?);
        let screen = Self {
            terminal,
            has_color: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
            is_plain_text_mode: false,
            event_stream: EventStream::new(),
            signals: [
                signal(SignalKind::hangup())?,
                signal(SignalKind::terminate())?,
                signal(SignalKind::interrupt())?,
            ],
        };
        // Under NO_COLOR crossterm turns each colour into a full reset, which also drops bold and reverse.
        crossterm::style::force_color_output(true);
        enable_raw_mode()?;
        // Bracketed paste prevents accidentally pasted text from being handled as key presses.
        execute!(stdout(), EnterAlternateScreen, EnableBracketedPaste, Clear(ClearType::All))?;
        Ok(screen)
    }

    /// Waits for the next input event. Returns `None` if the terminal has closed or one of `signals` arrives.
    pub async fn read_event(&mut self) -> Option<Event> {
        let [hangup_signal, terminate_signal, interrupt_signal] = &mut self.signals;
        tokio::select! {
            event = self.event_stream.next() => event?.ok(),
            _ = hangup_signal.recv() => None,
            _ = terminate_signal.recv() => None,
            _ = interrupt_signal.recv() => None,
        }
    }

    pub fn draw_frame(&mut self, render_frame: impl FnOnce(&mut Frame)) -> io::Result<()> {
        if self.is_plain_text_mode {
            return Ok(());
        }
        let has_color = self.has_color;
        // A synchronized update prevents partially drawn frames over a slow connection.
        queue!(stdout(), BeginSynchronizedUpdate)?;
        self.terminal.draw(|frame| {
            render_frame(frame);
            for cell in frame.buffer_mut().content.iter_mut().filter(|_| !has_color) {
                cell.set_fg(Color::Reset).set_bg(Color::Reset);
            }
        })?;
        execute!(stdout(), EndSynchronizedUpdate)
    }

    /// Executes `request`. Returns `false` if the event loop must exit.
    pub(super) fn handle_request(&mut self, request: Option<TerminalRequest>) -> std::io::Result<bool> {
        match request {
            Some(TerminalRequest::Quit) => return Ok(false),
            Some(TerminalRequest::Copy(text)) => self.copy_to_clipboard(&text)?,
            Some(TerminalRequest::ShowPlainText(text)) => self.show_plain_text(&text)?,
            Some(TerminalRequest::ExitPlainText) => self.exit_plain_text()?,
            None => {}
        }
        Ok(true)
    }

    /// Uses OSC 52: the terminal emulator sets the clipboard, so copying works over SSH.
    fn copy_to_clipboard(&mut self, text: &str) -> io::Result<()> {
        execute!(stdout(), CopyToClipboard::to_clipboard_from(text))
    }

    /// Shows text with no borders or hard wraps, so that it can be selected with the mouse.
    fn show_plain_text(&mut self, text: &str) -> io::Result<()> {
        self.is_plain_text_mode = true;
        let text = format!("{text}\n\n# Select the text above. Press any key to return.").replace('\n', "\r\n");
        execute!(stdout(), Clear(ClearType::All), MoveTo(0, 0), Print(text))
    }

    fn exit_plain_text(&mut self) -> io::Result<()> {
        self.is_plain_text_mode = false;
        let terminal_size = self.terminal.size()?;
        self.terminal.resize(terminal_size.into())
    }
}

impl Drop for TerminalScreen {
    fn drop(&mut self) {
        // The panic hook has restored the terminal. A second restore would move the cursor over the panic message.
        if !std::thread::panicking() {
            restore_terminal();
        }
    }
}
