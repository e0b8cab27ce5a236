//! Renders the README screenshot, `assets/screen.svg`: the TUI at the side selection of the first drill.

use crossterm::event::{Event, KeyCode};
use quorate::{
    app::drill::DrillSession,
    engine::{incident::JobKind, runbook::Runbook},
    simulator::{BUILT_IN_DRILLS, DrillScenario, SimulatedTransport},
    systems,
    ui::tui::TuiApp,
};
use ratatui::{
    Terminal,
    backend::TestBackend,
    buffer::{Buffer, Cell},
    style::{Color, Modifier},
};
use std::{fmt::Write, time::Duration};

const CELL_SIZE: (f32, f32) = (9.0, 18.0);
const BACKGROUND_COLOR: &str = "#1b1e24";

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let (drill_script, simulation) =
        DrillScenario::load_scenario(BUILT_IN_DRILLS[0].0)?.instantiate_drill(5, &systems::list_simulated_systems())?;
    let (temp_directory, runbook) = (tempfile::tempdir()?, Runbook::load_built_in_runbook(drill_script.system)?);
    let transport = SimulatedTransport::new(simulation, "2027-01-02T03:12:00Z".parse()?, Duration::ZERO);
    let (drill, driver) =
        DrillSession::start_session(drill_script, runbook, &temp_directory.path().join("drill"), transport)?;
    let mut tui_app = TuiApp::from_drill(driver, drill);
    tui_app.handle_event(&Event::Key(KeyCode::Enter.into()));
    loop {
        for _ in 0..8 {
            tui_app.advance_drill_clock(Duration::from_millis(600));
            tui_app.driver.process_next_result().await;
        }
        tui_app.sync_session_state();
        let Some(job) = tui_app.get_session().current_job.clone() else { continue };
        // Select the keys that the task requires: run and type the confirmation, attest, or continue.
        let keys = match job.kind {
            JobKind::Choice { .. } => break,
            _ if job.can_run() && job.phase == quorate::engine::incident::JobPhase::Ready => {
                format!("\n{}{}", job.confirmation_text, if job.confirmation_text.is_empty() { "" } else { "\n" })
            }
            _ if job.list_checks_to_attest().next().is_some() => "\na".into(),
            _ => "\n".into(),
        };
        for key in keys.chars() {
            tui_app.handle_event(&Event::Key(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }.into()));
        }
    }
    let mut terminal = Terminal::new(TestBackend::new(90, 25))?;
    terminal.draw(|frame| tui_app.render_frame(frame))?;
    Ok(std::fs::write(
        concat!(env!("CARGO_MANIFEST_DIR"), "/assets/screen.svg"),
        render_svg(terminal.backend().buffer())?,
    )?)
}

/// Converts the foreground of `cell` to a hex color. Only xterm palette indices 16 to 255 are mapped.
fn format_color(cell: &Cell) -> String {
    let convert_channel_level = |color_level: u8| if color_level == 0 { 0 } else { 55 + 40 * color_level };
    match cell.fg {
        Color::Indexed(gray_index @ 232..) => format!("#{0:02x}{0:02x}{0:02x}", 8 + 10 * (gray_index - 232)),
        Color::Indexed(index @ 16..) => format!(
            "#{:02x}{:02x}{:02x}",
            convert_channel_level((index - 16) / 36),
            convert_channel_level((index - 16) / 6 % 6),
            convert_channel_level((index - 16) % 6)
        ),
        _ => "#e4e6eb".into(),
    }
}

fn render_svg(buffer: &Buffer) -> Result<String, std::fmt::Error> {
    let (width, height) =
        (f32::from(buffer.area.width + 2) * CELL_SIZE.0, f32::from(buffer.area.height + 1) * CELL_SIZE.1);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' font-size='14.95' font-family='DejaVu Sans Mono,Menlo,Consolas,monospace'>\n"
    );
    writeln!(svg, "<rect width='{width}' height='{height}' rx='8' fill='{BACKGROUND_COLOR}'/>")?;
    for (row_index, cells) in buffer.content.chunks(buffer.area.width.into()).enumerate() {
        let (mut column_index, y) = (1, (row_index as f32 + 0.5) * CELL_SIZE.1);
        for cell_run in cells.chunk_by(|a, b| a.style() == b.style() && (a.symbol() == " ") == (b.symbol() == " ")) {
            let (first_cell, mut fill_color) = (&cell_run[0], format_color(&cell_run[0]));
            let (x, run_width) = (column_index as f32 * CELL_SIZE.0, cell_run.len() as f32 * CELL_SIZE.0);
            if first_cell.modifier.contains(Modifier::REVERSED) {
                writeln!(
                    svg,
                    "<rect x='{x}' y='{y}' width='{}' height='{}' fill='{fill_color}'/>",
                    run_width + 0.5,
                    CELL_SIZE.1
                )?;
                fill_color = BACKGROUND_COLOR.into();
            }
            // Each word has an explicit `x` and `textLength`, so that the columns align in any font.
            let text = cell_run.iter().map(Cell::symbol).collect::<String>().replace('&', "&amp;").replace('<', "&lt;");
            let weight_attribute =
                if first_cell.modifier.contains(Modifier::BOLD) { " font-weight='bold'" } else { "" };
            if first_cell.symbol() != " " {
                writeln!(
                    svg,
                    "<text x='{x}' y='{}' textLength='{run_width}' fill='{fill_color}'{weight_attribute}>{text}</text>",
                    y + 14.0
                )?;
            }
            column_index += cell_run.len();
        }
    }
    Ok(svg + "</svg>\n")
}
