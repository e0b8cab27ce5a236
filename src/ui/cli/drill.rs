//! `quorate drill`, and the start screen.

use super::{
    incident::{ResumeArgs, RunArgs},
    print_text,
};
use crate::{
    app::{drill, session::store},
    engine::runbook::Runbook,
    simulator::{BUILT_IN_DRILLS, DrillScenario, SimulatedTransport},
    systems,
    ui::tui::{self, StartAction, TuiApp},
    util::text::quote_shell_word,
};
use anyhow::Context;
use clap::Args;
use itertools::Itertools;
use std::{path::PathBuf, time::Duration};

/// The wall-clock interval between polls of the simulated nodes.
const TICK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args, Default)]
pub struct DrillArgs {
    /// A built-in drill, or your own scenario file [default: pick from a list]
    #[arg(id = "name", value_name = "NAME|FILE")]
    drill_name: Option<String>,
    /// List the built-in drills
    #[arg(long = "list", conflicts_with = "name")]
    should_list_drills: bool,
    /// The random seed, which determines the names, the failing node and the write counts [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Print the facilitator guide, with the answers, instead of starting the drill
    #[arg(long = "guide", requires = "name")]
    should_print_guide: bool,
    /// Practise your own runbook
    #[arg(long = "runbook", value_name = "FILE")]
    runbook_path: Option<PathBuf>,
    /// The directory for the drill's bundle [default: a new directory under ~/.local/state/quorate]
    #[arg(long = "dir", value_name = "DIR")]
    bundle_directory: Option<PathBuf>,
}

fn list_built_in_drills() -> anyhow::Result<Vec<(String, String)>> {
    BUILT_IN_DRILLS
        .iter()
        .map(|(name, _)| Ok((name.to_string(), DrillScenario::load_scenario(name)?.get_title())))
        .collect()
}

pub async fn run_start_screen() -> anyhow::Result<u8> {
    tui::require_terminal().context("with no command, quorate opens its start screen (see `quorate --help`)")?;
    match tui::show_start_menu(Some(store::list_open_incidents().unwrap_or_default()), list_built_in_drills()?).await? {
        Some(StartAction::Incident(targets)) => RunArgs::from_targets(targets).run_command().await,
        Some(StartAction::Resume(incident_directory)) => {
            ResumeArgs::from_directory(incident_directory).run_command().await
        }
        Some(StartAction::Drill(name)) => {
            DrillArgs { drill_name: Some(name), ..DrillArgs::default() }.run_command().await
        }
        None => Ok(0),
    }
}

impl DrillArgs {
    pub async fn run_command(self) -> anyhow::Result<u8> {
        if self.should_list_drills {
            print_text(&list_built_in_drills()?.iter().map(|(name, title)| format!("{name:<17} {title}")).join("\n"))?;
            return Ok(0);
        }
        let name = match self.drill_name {
            Some(name) => name,
            None => {
                tui::require_terminal()?;
                let Some(StartAction::Drill(name)) = tui::show_start_menu(None, list_built_in_drills()?).await? else {
                    return Ok(0);
                };
                name
            }
        };
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(1..10_000));
        let (script, simulation) =
            DrillScenario::load_scenario(&name)?.instantiate_drill(seed, &systems::list_simulated_systems())?;
        if self.should_print_guide {
            print_text(script.render_facilitator_guide().trim_end())?;
            return Ok(0);
        }
        let runbook = Runbook::load_runbook(script.system, self.runbook_path.as_deref())?;
        tui::require_terminal()?;
        let now = chrono::Utc::now();
        let bundle_directory = self
            .bundle_directory
            .map_or_else(|| store::build_incident_path(now, &format!("drill-{}", script.name)), Ok)?;
        let (drill, driver) = drill::DrillSession::start_session(
            script,
            runbook,
            &bundle_directory,
            SimulatedTransport::new(simulation, now, TICK_INTERVAL),
        )?;
        let mut tui_app = tui::run_event_loop(TuiApp::from_drill(driver, drill)).await?;
        if tui_app.get_session().incident.outcome.is_none() {
            tui_app.record_debrief();
        }
        let debrief = tui_app.build_debrief().map(|debrief| debrief.format_report()).unwrap_or_default();
        let _ = print_text(&format!(
            "{debrief}\n\nThe drill's bundle is in {}\nTo repeat this drill: quorate drill {} --seed {seed}",
            bundle_directory.display(),
            quote_shell_word(&name)
        ));
        Ok(0)
    }
}
