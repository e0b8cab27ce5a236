//! Renders a command template both as text for the operator and as a request for the transport.

use super::IncidentEvaluator;
use crate::{
    engine::{
        runbook::{
            CommandTemplate,
            template::{EscapeMode, TemplateEngine, TemplateError},
        },
        system::AdminCall,
    },
    model::{
        diagnosis::NodeReport,
        records::NoSingleLeaderError,
        request::{HttpMethod, HttpRequest, SimulatedAction, TransportRequest},
    },
    util::{redact, text::quote_shell_word},
};
use itertools::Itertools;
use minijinja::Value;
use std::collections::BTreeMap;

/// The reason that a command cannot be rendered.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RenderError {
    #[error(transparent)]
    Template(#[from] TemplateError),
    #[error("in `exec`, {0}")]
    ExecTemplate(TemplateError),
    #[error(transparent)]
    NoSingleLeader(#[from] NoSingleLeaderError),
    #[error("{system} has no admin commands; use `http`, `run` or `local`")]
    NoAdminCommands { system: &'static str },
    #[error("{detail}")]
    InvalidAdminCommand { detail: String },
    #[error("no leader responds")]
    NoLeader,
    #[error("there is no node to run it on")]
    NoNode,
    #[error("it is not an HTTP request")]
    InvalidRequestLine,
    #[error("it needs a value that was masked as a secret")]
    MaskedValue,
    #[error("the node's name or host starts with `-`, which `exec` would parse as an option")]
    OptionLikeHost,
    #[error("`exec` has an unclosed quote")]
    UnclosedExecQuote,
    #[error("that side does not respond")]
    UnresponsiveLoser,
    #[error("the side to compare it with does not respond")]
    UnresponsiveWinner,
    #[error("there is no single writable cluster to restore into")]
    NoWritableCluster,
}

/// What a cluster file specifies about commands on hosts.
pub trait HostCommands: Sync {
    /// The replacement for the runbook's command `name`.
    fn get_command_override(&self, name: &str) -> Option<CommandTemplate>;
    /// `None` if there is no `exec`.
    fn build_exec_request(
        &self,
        templates: &TemplateEngine,
        script: &str,
        context: &Value,
    ) -> Result<Option<TransportRequest>, RenderError>;
    /// `None` if the file does not list `node`.
    fn find_host_variables(&self, node: &NodeReport) -> Option<HostVariables<'_>>;
}

#[derive(Clone, Copy)]
pub struct HostVariables<'a> {
    pub name: &'a String,
    pub host: &'a Option<String>,
    pub variables: &'a BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct RenderedCommand {
    /// Ready to paste, and never masked: apply `redact::mask_free_text` before storing it.
    pub text: String,
    /// "on node-1 (es1), as root"; empty if `text` is an instruction and not a command.
    pub location_label: String,
    /// `None` if quorate cannot execute the command.
    pub request: Option<TransportRequest>,
    /// Requests to other nodes that have the same effect as `request`. Retries alternate between all of them.
    pub alternative_requests: Vec<TransportRequest>,
}

/// `Ok(None)` means that there is no command: the task's Markdown body has the instructions.
pub type RenderResult = Result<Option<RenderedCommand>, RenderError>;

impl IncidentEvaluator<'_> {
    /// Renders the cluster file's override of `name`, else `inline_command`, else the runbook's shared command.
    pub(super) fn render_named_command(
        &self,
        name: &str,
        inline_command: &CommandTemplate,
        node: Option<&NodeReport>,
        context: &Value,
    ) -> RenderResult {
        let command_override =
            self.settings.host_commands.and_then(|host_commands| host_commands.get_command_override(name));
        let shared_command = self.runbook.commands.get(name).filter(|_| inline_command.is_empty());
        self.render_command(command_override.as_ref().or(shared_command).unwrap_or(inline_command), node, context)
    }

    pub(super) fn render_command(
        &self,
        command: &CommandTemplate,
        node: Option<&NodeReport>,
        context: &Value,
    ) -> RenderResult {
        let render_text = |escape_mode, text: &str| self.runbook.templates.render_template(escape_mode, text, context);
        let get_target_node = || {
            node.filter(|_| !command.should_target_leader).or(self.find_quorum_winner()).ok_or(RenderError::NoLeader)
        };
        let mut alternative_requests = Vec::new();
        let (text, location_label, request) = if let Some(node_script) = &command.node_script {
            let script = render_text(EscapeMode::Shell, &node_script.text)?;
            let node = node.ok_or(RenderError::NoNode)?;
            // Clones can share a name and a host.
            let has_duplicate_name = self
                .get_diagnosis()
                .nodes
                .iter()
                .any(|other_node| other_node.get_name() == node.get_name() && other_node.address != node.address);
            let host = context
                .get_attr("host")
                .ok()
                .filter(|_| !has_duplicate_name)
                .map_or(node.address.to_string(), |host| host.to_string());
            let build_exec_request = |host_commands: &dyn HostCommands| {
                host_commands.build_exec_request(&self.runbook.templates, &script, context)
            };
            let request = self.settings.host_commands.map_or(Ok(None), build_exec_request)?;
            (script, format!("on {} ({host}), as root", node.get_name()), request)
        } else if let Some(local_script) = &command.local_script {
            let script = render_text(EscapeMode::Shell, &local_script.text)?;
            (script.clone(), "from this machine".into(), Some(TransportRequest::from_shell_script(script)))
        } else if let Some(http_request) = &command.http_request {
            let request_line = render_text(EscapeMode::Url, &http_request.text)?;
            let (method, path) =
                HttpMethod::parse_request_line(&request_line).ok_or(RenderError::InvalidRequestLine)?;
            let node = get_target_node()?;
            let body =
                command.request_body.as_ref().map(|body| render_text(EscapeMode::Json, &body.text)).transpose()?;
            let request = HttpRequest::new(&node.get_endpoint(), method, path, body);
            (self.format_curl_command(&request), "from this machine".into(), Some(TransportRequest::Http(request)))
        } else if let Some(admin_command) = &command.admin_command {
            let (target_node, system) = (get_target_node()?, self.runbook.system);
            let command_json = render_text(EscapeMode::Json, &admin_command.text)?;
            let builder =
                system.admin_command_builder.ok_or(RenderError::NoAdminCommands { system: system.spec.name })?;
            let build_request = |node: &NodeReport| {
                let admin_call = AdminCall {
                    endpoint: node.get_endpoint(),
                    command: &command_json,
                    user: self.settings.user,
                    system_options: self.settings.system_options,
                    connection_options: self.settings.connection_options,
                };
                builder
                    .build_admin_request(admin_call)
                    .map_err(|error| RenderError::InvalidAdminCommand { detail: error.to_string() })
            };
            let (request, arguments) = build_request(target_node)?;
            if command.should_target_leader && builder.can_voters_forward_commands() {
                for voter in self.list_peer_voters(target_node) {
                    alternative_requests.push(build_request(voter)?.0);
                }
            }
            (
                arguments.iter().map(|argument| quote_shell_word(argument)).join(" "),
                "from this machine".into(),
                Some(request),
            )
        } else {
            (
                command
                    .manual_instructions
                    .as_ref()
                    .map(|text| render_text(EscapeMode::Text, &text.text))
                    .transpose()?
                    .unwrap_or_default(),
                String::new(),
                None,
            )
        };
        // Responses are masked on receipt, so a value taken from a response can be `MASK` instead of the real value.
        let list_sources = || command.list_variants().chain(&command.request_body);
        if text.contains(redact::MASK) && !list_sources().any(|source| source.text.contains(redact::MASK)) {
            return Err(RenderError::MaskedValue);
        }
        Ok((!text.is_empty()).then_some(RenderedCommand { text, location_label, request, alternative_requests }))
    }

    /// The responding winners, other than `node`, that vote in the quorum of `node`'s side.
    fn list_peer_voters(&self, node: &NodeReport) -> impl Iterator<Item = &NodeReport> {
        self.list_responding_winners().filter(|voter| {
            voter.address != node.address
                && voter.side_id == node.side_id
                && voter.is_in_quorum
                && voter.profile.can_vote == Some(true)
        })
    }

    /// In a drill, replaces any command that is not a request to a node, or a missing command, with `action`.
    pub(super) fn simulate_action(&self, render_result: RenderResult, action: SimulatedAction) -> RenderResult {
        let is_simulated = |check_names: &[&str]| action.kind.is_some() || check_names.contains(&action.name.as_str());
        if !self.settings.simulated_checks.is_some_and(is_simulated) {
            return render_result;
        }
        match render_result.unwrap_or_default() {
            Some(rendered_command)
                if rendered_command.request.as_ref().is_some_and(|request| request.get_address().is_some()) =>
            {
                Ok(Some(rendered_command))
            }
            rendered_command => Ok(Some(RenderedCommand {
                request: Some(TransportRequest::Simulated(action)),
                ..rendered_command.unwrap_or_default()
            })),
        }
    }

    fn format_curl_command(&self, request: &HttpRequest) -> String {
        let url = request.format_url(self.settings.connection_options.uses_tls(self.settings.system_options));
        let body = request.body.iter().flat_map(|body| ["-d", body]);
        let arguments = ["-X", request.method.as_str(), &url].into_iter().chain(body).map(quote_shell_word);
        self.build_curl_prefix().iter().map(|argument| quote_shell_word(argument)).chain(arguments).join(" ")
    }
}
