//! `quorate runbook`

use super::{DAMAGED_INPUT_EXIT_CODE, print_error, print_text};
use crate::{
    engine::runbook::{DiagnosticList, Runbook},
    systems,
    util::text::{format_count, read_user_file, suggest_name},
};
use anyhow::bail;
use clap::Subcommand;
use std::path::Path;

#[derive(Subcommand)]
pub enum RunbookCommand {
    /// List the built-in runbooks and their paths
    List,
    /// Print a runbook, to read or to copy and change
    Show {
        #[arg(value_name = "NAME|FILE")]
        runbook: String,
    },
    /// Report each error in a runbook, with its line and a hint
    Check {
        #[arg(value_name = "NAME|FILE", required = true)]
        runbooks: Vec<String>,
    },
}

fn read_runbook_source(runbook_name: &str) -> anyhow::Result<String> {
    match systems::find_system(runbook_name) {
        Some(system) => Ok(system.adapter.expand_runbook()),
        None if Path::new(runbook_name).exists() || runbook_name.contains(['/', '.']) => {
            read_user_file(Path::new(runbook_name))
        }
        None => bail!(
            "there is no runbook or file `{runbook_name}`; {}",
            suggest_name(runbook_name, systems::list_adapters().map(|system| system.spec.name))
        ),
    }
}

fn format_outline(runbook: &Runbook) -> String {
    let format_path = |(verdict, step_indices): (&crate::model::diagnosis::Verdict, &Vec<usize>)| {
        let steps =
            step_indices.iter().map(|&step_index| &runbook.steps[step_index]).filter(|step| !step.label.is_empty());
        let step_labels: Vec<&str> = steps.map(|step| step.label.as_str()).collect();
        format!("\n  {:<12} {}", verdict.as_str(), step_labels.join(", "))
    };
    format!("{}: {}{}", runbook.name, runbook.title, runbook.paths.iter().map(format_path).collect::<String>())
}

impl RunbookCommand {
    pub fn run_command(self) -> anyhow::Result<u8> {
        match self {
            Self::List => systems::list_adapters()
                .into_iter()
                .try_for_each(|system| print_text(&format_outline(&Runbook::load_built_in_runbook(system)?)))?,
            Self::Show { runbook } => print_text(read_runbook_source(&runbook)?.trim_end())?,
            Self::Check { runbooks } => {
                let mut failures: Vec<DiagnosticList> = Vec::new();
                for name in &runbooks {
                    match Runbook::parse_linted_source(name, &read_runbook_source(name)?, &systems::list_adapters()) {
                        Ok(runbook) => print_text(&format!(
                            "{name} is fine: {}, and a path for every verdict.",
                            format_count(runbook.steps.len() - 1, "step", "steps")
                        ))?,
                        Err(diagnostics) => failures.push(diagnostics),
                    }
                }
                failures.iter().for_each(|diagnostics| print_error(&diagnostics.to_string()));
                return Ok(if failures.is_empty() { 0 } else { DAMAGED_INPUT_EXIT_CODE });
            }
        }
        Ok(0)
    }
}
