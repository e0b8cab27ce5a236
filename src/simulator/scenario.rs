//! Parses a drill file, and builds its script for a given seed.

use super::{
    DrillInject, DrillOperation, DrillScript, SimulatedNodeSpec, SimulatedSystem, Simulation, SimulationSpec,
    operation::{self, DrillValueError},
};
use crate::{
    engine::{
        runbook::{
            Diagnostic, DiagnosticList, TemplateSource,
            template::{EscapeMode, TemplateEngine},
        },
        system::SystemAdapter,
    },
    model::action::ActionKind,
    util::text::{read_user_file, suggest_name},
};
use anyhow::Context;
use serde::Deserialize;
use std::{collections::BTreeMap, path::Path};

macro_rules! include_built_in_drills {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../assets/drills/", $name, ".yaml")))),*] };
}

/// The name and YAML source of each built-in drill, in the recommended order.
pub const BUILT_IN_DRILLS: [(&str, &str); 15] = include_built_in_drills!(
    "forced-node",
    "firewall-6x",
    "firewall",
    "second-cluster",
    "rolling-restart",
    "lost-zone",
    "zk-three-two",
    "zk-two-rooms",
    "zk-old-leader",
    "zk-two-ensembles",
    "mongo-deploy",
    "mongo-cut-primary",
    "mongo-forced",
    "etcd-forced",
    "etcd-lost-quorum"
);

const MAX_NODES: usize = 30;
const CLUSTER_NAMES: [&str; 8] = ["shop", "ledger", "catalog", "tickets", "payments", "search", "parcels", "bookings"];
const HOST_PREFIXES: [&str; 6] = ["node-", "host-", "db-", "srv-", "prod-", "store-"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScenarioFile {
    title: String,
    system: TemplateSource,
    version: TemplateSource,
    briefing: TemplateSource,
    nodes: Vec<ScenarioNode>,
    #[serde(default)]
    settings: BTreeMap<String, String>,
    #[serde(rename = "fault")]
    fault_operations: Vec<TemplateSource>,
    #[serde(default)]
    injects: Vec<ScenarioInject>,
    #[serde(default)]
    hints: Vec<TemplateSource>,
    #[serde(default)]
    questions: Vec<TemplateSource>,
    answer: TemplateSource,
    #[serde(rename = "keep")]
    expected_winner: Option<TemplateSource>,
    #[serde(rename = "mistake", default)]
    mistake_operations: Vec<TemplateSource>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScenarioNode {
    id: TemplateSource,
    zone: Option<String>,
    role: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScenarioInject {
    #[serde(rename = "at")]
    time_offset: TemplateSource,
    #[serde(rename = "says")]
    message: Option<TemplateSource>,
    #[serde(rename = "permits")]
    permitted_action: Option<ActionKind>,
    #[serde(default, rename = "do")]
    operations: Vec<TemplateSource>,
}

pub struct DrillScenario {
    pub name: String,
    source_name: String,
    yaml_source: String,
    scenario_file: ScenarioFile,
}

impl DrillScenario {
    /// Loads the built-in drill `name`, or else the drill file at the path `name`.
    pub fn load_scenario(name: &str) -> anyhow::Result<Self> {
        if let Some((name, yaml_source)) = BUILT_IN_DRILLS.iter().find(|(built_in_name, _)| *built_in_name == name) {
            return Ok(Self::parse_yaml(name, name, yaml_source)?);
        }
        let path = Path::new(name);
        anyhow::ensure!(
            path.exists() || name.contains(['/', '.']),
            "there is no drill `{name}`; {}",
            suggest_name(name, BUILT_IN_DRILLS.map(|(name, _)| name))
        );
        let file_stem = path.file_stem().context("that is not a file")?.to_string_lossy();
        Ok(Self::parse_yaml(&crate::util::text::truncate_line(&file_stem, 60), name, &read_user_file(path)?)?)
    }

    pub fn parse_yaml(name: &str, source_name: &str, yaml_source: &str) -> Result<Self, DiagnosticList> {
        let scenario_file = serde_saphyr::from_str(yaml_source).map_err(|error| {
            DiagnosticList::new(source_name, yaml_source, vec![Diagnostic::from_yaml(&error, yaml_source, 1)])
        })?;
        Ok(Self { name: name.into(), source_name: source_name.into(), yaml_source: yaml_source.into(), scenario_file })
    }

    pub fn get_title(&self) -> String {
        crate::util::text::truncate_line(&self.scenario_file.title, 100)
    }

    /// Builds the cluster and applies the fault. Returns the script, and the simulation at the start of the drill.
    pub fn instantiate_drill(
        &self,
        seed: u64,
        systems: &[SimulatedSystem],
    ) -> Result<(DrillScript, Simulation), DiagnosticList> {
        let mut diagnostics = Vec::new();
        let drill_instance =
            self.build_script(seed, systems, &mut diagnostics).map_err(|diagnostic| diagnostics.push(diagnostic)).ok();
        drill_instance
            .filter(|_| diagnostics.is_empty())
            .ok_or_else(|| DiagnosticList::new(&self.source_name, &self.yaml_source, diagnostics))
    }

    fn build_healthy_simulation(
        &self,
        systems: &[SimulatedSystem],
        rng: &mut fastrand::Rng,
    ) -> Result<(&'static SystemAdapter, String, Simulation), Diagnostic> {
        let scenario_file = &self.scenario_file;
        let format_hint = || {
            format!(
                "{}; the product goes under `version`",
                suggest_name(&scenario_file.system.text, systems.iter().map(|(system, _)| system.spec.name))
            )
        };
        let &(system, factory) =
            systems.iter().find(|(system, _)| system.spec.name == scenario_file.system.text).ok_or_else(|| {
                Diagnostic::new(
                    scenario_file.system.line_number,
                    format!("unknown system `{}`", scenario_file.system.text),
                    format_hint(),
                )
            })?;
        if !(1..=MAX_NODES).contains(&scenario_file.nodes.len()) {
            return Err(Diagnostic::new(
                scenario_file.version.line_number,
                format!("a drill has 1 to {MAX_NODES} nodes"),
                "list them under `nodes`, as `- id: a`",
            ));
        }
        if let Some((_, node)) = scenario_file.nodes.iter().enumerate().find(|(node_index, node)| {
            scenario_file.nodes[..*node_index].iter().any(|previous_node| previous_node.id.text == node.id.text)
        }) {
            return Err(Diagnostic::new(
                node.id.line_number,
                format!("two nodes have the id `{}`", node.id.text),
                "give each node a unique id",
            ));
        }
        let nodes = scenario_file
            .nodes
            .iter()
            .map(|node| SimulatedNodeSpec { zone: node.zone.clone(), role: node.role.clone() })
            .collect();
        let cluster_name = CLUSTER_NAMES[rng.usize(..CLUSTER_NAMES.len())];
        let spec = SimulationSpec {
            cluster_name: cluster_name.into(),
            version: scenario_file.version.text.clone(),
            nodes,
            settings: scenario_file.settings.clone(),
            seed: rng.u64(..),
        };
        let mut node_indices: Vec<usize> = (0..scenario_file.nodes.len()).collect();
        rng.shuffle(&mut node_indices);
        let simulation =
            Simulation::new((system, factory), &spec, HOST_PREFIXES[rng.usize(..HOST_PREFIXES.len())], &node_indices)
                .map_err(|error| {
                let line_index = error
                    .get_source_token()
                    .and_then(|token| self.yaml_source.lines().position(|line| line.contains(token)));
                Diagnostic::new(
                    line_index.map_or(scenario_file.version.line_number, |line_index| line_index + 1),
                    error.to_string(),
                    "the manual's page on drills lists the versions, roles and settings",
                )
            })?;
        Ok((system, cluster_name.into(), simulation))
    }

    fn build_script(
        &self,
        seed: u64,
        systems: &[SimulatedSystem],
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<(DrillScript, Simulation), Diagnostic> {
        let (scenario_file, mut rng) = (&self.scenario_file, fastrand::Rng::with_seed(seed));
        let (system, cluster_name, healthy_simulation) = self.build_healthy_simulation(systems, &mut rng)?;
        let node_ids: Vec<String> = scenario_file.nodes.iter().map(|node| node.id.text.clone()).collect();
        let template_variables = node_ids
            .iter()
            .cloned()
            .zip(healthy_simulation.hosts.machines.iter().map(|host| host.name.clone()))
            .chain([("cluster".into(), cluster_name)])
            .collect();
        let mut reader = ScenarioReader {
            node_ids,
            template_variables,
            simulation: &healthy_simulation,
            template_engine: TemplateEngine::new(&BTreeMap::new()),
            diagnostics,
        };
        let mut injects: Vec<DrillInject> =
            scenario_file.injects.iter().map(|inject| reader.parse_inject(inject)).collect();
        injects.sort_by_key(|inject| inject.offset_seconds);
        // Randomize the long waits, so that each side's write count varies with the seed.
        let randomize_wait = |operation| match operation {
            DrillOperation::Wait(seconds @ 60..) => DrillOperation::Wait(seconds + rng.u64(..=seconds / 2)),
            other_operation => other_operation,
        };
        let fault_operations: Vec<DrillOperation> =
            reader.parse_operations(&scenario_file.fault_operations).into_iter().map(randomize_wait).collect();
        let mut simulation = healthy_simulation.clone();
        fault_operations.iter().for_each(|operation| simulation.apply_operation(operation));
        simulation.start_scoring();
        let expected_winner = scenario_file.expected_winner.as_ref().and_then(|expected_winner| {
            reader.record_diagnostic(
                expected_winner.line_number,
                operation::find_node_index(&expected_winner.text, &reader.node_ids),
            )
        });
        let script = DrillScript {
            name: self.name.clone(),
            title: self.get_title(),
            seed,
            system,
            briefing: reader.render_text(&scenario_file.briefing),
            hints: scenario_file.hints.iter().map(|hint| reader.render_text(hint)).collect(),
            review_questions: scenario_file.questions.iter().map(|question| reader.render_text(question)).collect(),
            answer: reader.render_text(&scenario_file.answer),
            mistake_operations: reader.parse_operations(&scenario_file.mistake_operations),
            initial_verdict: simulation.get_ground_truth().verdict,
            initial_lost_count: simulation.count_write_outcomes().lost_count,
            healthy_simulation: healthy_simulation.clone(),
            fault_operations,
            injects,
            expected_winner,
        };
        Ok((script, simulation))
    }
}

/// Converts the fields of a drill file to script values, and records a diagnostic for each invalid field.
struct ScenarioReader<'a> {
    node_ids: Vec<String>,
    template_variables: BTreeMap<String, String>,
    simulation: &'a Simulation,
    template_engine: TemplateEngine,
    diagnostics: &'a mut Vec<Diagnostic>,
}

impl ScenarioReader<'_> {
    fn record_diagnostic<T>(&mut self, line_number: usize, result: Result<T, DrillValueError>) -> Option<T> {
        result
            .map_err(|error| {
                self.diagnostics.push(Diagnostic::new(line_number, error.to_string(), error.format_hint()))
            })
            .ok()
    }

    fn render_text(&mut self, template: &TemplateSource) -> String {
        let render_result = self.render_template(&template.text);
        self.record_diagnostic(template.line_number, render_result).unwrap_or_default()
    }

    fn render_template(&self, template_source: &str) -> Result<String, DrillValueError> {
        let variables = self
            .template_engine
            .list_variables(template_source)
            .map_err(|(_, error)| DrillValueError::InvalidTemplate(error.to_string()))?;
        if let Some(name) = variables.into_iter().find(|name| !self.template_variables.contains_key(name)) {
            return Err(DrillValueError::UnknownVariable {
                hint: suggest_name(&name, self.template_variables.keys()),
                name,
            });
        }
        self.template_engine
            .render_template(
                EscapeMode::Text,
                template_source,
                &minijinja::value::Serde(&self.template_variables).into(),
            )
            .map_err(|error| DrillValueError::InvalidTemplate(error.to_string()))
    }

    fn parse_operations(&mut self, lines: &[TemplateSource]) -> Vec<DrillOperation> {
        lines
            .iter()
            .filter_map(|line| {
                self.record_diagnostic(
                    line.line_number,
                    DrillOperation::parse_line(&line.text, &self.node_ids, self.simulation.list_node_operations()),
                )
            })
            .collect()
    }

    fn parse_inject(&mut self, inject: &ScenarioInject) -> DrillInject {
        let operations = self.parse_operations(&inject.operations);
        if operations.iter().any(|operation| matches!(operation, DrillOperation::Wait(_))) {
            self.diagnostics.push(Diagnostic::new(
                inject.time_offset.line_number,
                "an inject cannot wait",
                "add another inject with a later `at`",
            ));
        }
        let offset_seconds = self
            .record_diagnostic(inject.time_offset.line_number, operation::parse_seconds(&inject.time_offset.text))
            .unwrap_or(0);
        DrillInject {
            offset_seconds,
            message: inject.message.as_ref().map(|message| self.render_text(message)).unwrap_or_default(),
            permitted_action: inject.permitted_action,
            operations,
        }
    }
}
