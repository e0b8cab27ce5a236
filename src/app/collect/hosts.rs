//! Builds read-only host commands and parses their output.

use crate::{
    app::cluster_file::{ClusterFile, CommandOverride},
    engine::{
        incident::{HostCommands, RenderError},
        logs::LogTimeZone,
        runbook::template::{EscapeMode, TemplateEngine},
    },
    model::{
        collected::{PortCheck, PortState},
        diagnosis::{Diagnosis, NodeReport},
        request::{TransportRequest, UtcTime},
    },
    util::text::quote_shell_word,
};
use itertools::Itertools;
use minijinja::{Value, context, value::Serde};

pub const CLOCK_SCRIPT: &str = "date '+%s.%N %z'; readlink /etc/localtime || true";

/// Builds commands for a node in the cluster file. Other nodes get none: a host name in a response is untrusted.
pub struct HostCommandBuilder<'a> {
    cluster_file: &'a ClusterFile,
    template_engine: TemplateEngine,
    context: Value,
}

impl<'a> HostCommandBuilder<'a> {
    pub fn from_node(cluster_file: &'a ClusterFile, diagnosis: &Diagnosis, node: &NodeReport) -> Option<Self> {
        let member = cluster_file.find_node(|address| node.has_address(address))?;
        let context = context! {
            node => Value::from(Serde(node)),
            name => member.name.clone(),
            host => member.host.clone().unwrap_or_else(|| member.url.address.format_host()),
            vars => Value::from(Serde(&member.variables)),
            cluster => diagnosis.cluster_name.clone(),
        };
        Some(Self { cluster_file, template_engine: TemplateEngine::new(&Default::default()), context })
    }

    /// Uses the override `command_name`, or else `default_script`. `None` if the script is empty or needs an unset
    /// `exec`.
    pub fn build_request(
        &self,
        command_name: &str,
        default_script: &str,
    ) -> Result<Option<TransportRequest>, RenderError> {
        let render_script = |script| self.template_engine.render_template(EscapeMode::Shell, script, &self.context);
        let script = match self.cluster_file.command_overrides.get(command_name) {
            Some(CommandOverride::Local { local_script }) => {
                return Ok(Some(TransportRequest::from_shell_script(render_script(local_script)?)));
            }
            _ if self.cluster_file.exec_template.is_none() => return Ok(None),
            Some(CommandOverride::OnNode(script)) => render_script(script)?,
            None => render_script(default_script)?,
        };
        if script.is_empty() {
            Ok(None)
        } else {
            self.cluster_file.build_exec_request(&self.template_engine, &script, &self.context)
        }
    }
}

pub fn parse_clock_output(output: &str) -> Option<(UtcTime, Option<LogTimeZone>)> {
    // Search every line, because a login banner may precede the output.
    output.lines().chain([""]).tuple_windows().find_map(|(line, zone_path)| {
        let (epoch_seconds, utc_offset) = line.trim().split_once(' ')?;
        let (whole_seconds, fraction) = epoch_seconds.split_once('.')?;
        let host_time = UtcTime::from_timestamp(whole_seconds.parse().ok()?, fraction.parse().unwrap_or(0))?;
        Some((
            host_time,
            LogTimeZone::from_host_output(
                utc_offset,
                zone_path.trim().rsplit("zoneinfo/").next().unwrap_or_default(),
                host_time,
            ),
        ))
    })
}

pub fn build_port_check_script(port_checks: &[PortCheck]) -> String {
    let format_check = |(index, port_check): (usize, &PortCheck)| {
        let connect_command =
            quote_shell_word(&format!(": < /dev/tcp/{}/{}", port_check.address.format_host(), port_check.address.port));
        format!(r#"(output=$(LC_ALL=C timeout 2 bash -c {connect_command} 2>&1); echo port {index} $? $output) &"#)
    };
    format!("{} wait", port_checks.iter().enumerate().map(format_check).join(" "))
}

/// Omits the ports whose check command failed to run.
pub fn parse_port_check_output(port_checks: &[PortCheck], output: &str) -> Vec<PortCheck> {
    let parse_line = |line: &str| {
        let (index, exit_code) = line.strip_prefix("port ")?.split(' ').next_tuple()?;
        let state = match exit_code {
            "0" => PortState::Open,
            "1" if line.contains("refused") => PortState::Refused,
            "1" | "124" | "143" => PortState::Unresponsive,
            _ => return None,
        };
        Some(PortCheck { state, ..port_checks.get(index.parse::<usize>().ok()?)?.clone() })
    };
    output.lines().filter_map(parse_line).sorted_by(|a, b| a.address.cmp(&b.address)).collect()
}
