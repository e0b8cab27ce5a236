//! The cluster file (`quorate.toml`): intended membership, connection settings and host commands.

use super::{connection::IncidentConfig, target};
use crate::{
    engine::{
        incident::{HostCommands, HostVariables, RenderError},
        runbook::{
            CommandTemplate, Runbook, TemplateSource,
            template::{EscapeMode, TemplateEngine},
        },
    },
    model::{
        address::{Address, Endpoint},
        capture::{DeclaredMembership, PollTarget},
        connection_options::{ConnectionOptions, PASSWORD_ENV},
        diagnosis::{Diagnosis, NodeReport},
        request::{SystemOptions, TransportRequest},
        view::{EMPTY_IDENTITY, NodeProfile, NodeStatus},
    },
    transport::auth::AuthOptions,
    util::text::{get_paste_hint, quote_shell_word, read_user_file, suggest_name},
};
use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;
use minijinja::Value;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::Path};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterFile {
    pub name: Option<String>,
    pub identity: Option<String>,
    /// The program and arguments that run a command on a node.
    #[serde(rename = "exec")]
    pub exec_template: Option<String>,
    #[serde(default, skip_serializing_if = "AuthOptions::is_empty")]
    pub auth: AuthOptions,
    #[serde(rename = "connect", default, skip_serializing_if = "ConnectionOptions::is_default")]
    pub connection_options: ConnectionOptions,
    /// System-specific options, as in the query part of a connection string.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "deserialize_options")]
    pub options: SystemOptions,
    #[serde(rename = "commands", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub command_overrides: BTreeMap<String, CommandOverride>,
    pub nodes: Vec<ClusterFileNode>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a command in quotes, or { local = \"command\" }")]
pub enum CommandOverride {
    OnNode(String),
    Local {
        #[serde(rename = "local")]
        local_script: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterFileNode {
    pub name: String,
    #[serde(with = "url")]
    pub url: Endpoint,
    #[serde(rename = "votes", default = "get_default_votes")]
    pub vote_count: u8,
    pub zone: Option<String>,
    /// The value of `{{ host }}` in command templates. Defaults to the host of `url`.
    pub host: Option<String>,
    #[serde(rename = "vars", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, String>,
}

/// Converts non-string TOML values, such as `tls = true` and `admin = 9990`, to strings.
fn deserialize_options<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<SystemOptions, D::Error> {
    let format_value = |value: toml::Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    Ok(toml::Table::deserialize(deserializer)?.into_iter().map(|(name, value)| (name, format_value(value))).collect())
}

fn get_default_votes() -> u8 {
    1
}

mod url {
    use super::{Endpoint, Itertools, target};
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(endpoint: &Endpoint, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(endpoint)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Endpoint, D::Error> {
        let targets = target::parse_targets(&[String::deserialize(deserializer)?])
            .map_err(|error| Error::custom(format!("{error:#}")))?;
        if targets.login.credentials.is_some() {
            return Err(Error::custom("keep credentials out of this file: use [auth] with `user` and `password_env`"));
        }
        if !targets.login.options.is_empty() {
            return Err(Error::custom("options apply to every node: put them under [options]"));
        }
        targets.endpoints.into_iter().exactly_one().map_err(|_| Error::custom("give one address per node"))
    }
}

const EXEC_HELP_COMMENT: &str = r#"# How to run a command on a node, as root. It collects logs, and serves `quorate run --execute`.
# exec = "ssh {{ host }} sudo"
# exec = "kubectl exec {{ name }} --"

"#;

const COMMANDS_HELP_COMMENT: &str = r#"
# Replace any command of the runbook by its name. `local` runs it on this machine.
# [commands]
# stop = "systemctl stop my-service"
# start = { local = "docker start {{ name }}" }
"#;

impl ClusterFile {
    pub fn read_from_path(path: &Path) -> anyhow::Result<Self> {
        let text = read_user_file(path)?;
        // The TOML error's `Display` quotes the source line, which may contain a password.
        let mut cluster_file: Self = toml::from_str(&text).map_err(|error| {
            let line_number = error
                .span()
                .and_then(|span| text.get(..span.start))
                .map_or(1, |prefix| prefix.matches('\n').count() + 1);
            let hint = text
                .lines()
                .nth(line_number - 1)
                .and_then(get_paste_hint)
                .map(|hint| format!("; {hint}"))
                .unwrap_or_default();
            anyhow!("{}:{line_number}: {}{hint}", path.display(), error.message())
        })?;
        cluster_file.validate_fields().with_context(|| path.display().to_string())?;
        let (base_directory, home_directory) =
            (path.parent().unwrap_or(path), std::env::home_dir().unwrap_or_default());
        for file_path in cluster_file.connection_options.list_paths_mut().chain(&mut cluster_file.auth.password_file) {
            *file_path = file_path
                .strip_prefix("~")
                .map_or_else(|_| base_directory.join(&file_path), |relative_path| home_directory.join(relative_path));
        }
        Ok(cluster_file)
    }

    fn validate_fields(&mut self) -> anyhow::Result<()> {
        ensure!(!self.nodes.is_empty(), "there are no [[nodes]]; `quorate init URL` writes them");
        ensure!(
            self.auth.count_password_sources() < 2,
            "under [auth], give only one of password_env, password_file and password_command"
        );
        ensure!(
            self.auth.user.is_none() || self.auth.token_kind.is_none(),
            "under [auth], give `user` or `token`, and not both"
        );
        let system = target::detect_system(self.nodes.iter().map(|node| &node.url))?;
        self.options =
            system.target_resolver.parse_options("", std::mem::take(&mut self.options)).context("under [options]")?;
        if let Some(address) = self.nodes.iter().map(|node| &node.url.address).duplicates().next() {
            bail!("two nodes have the address {address}");
        }
        if let Some(node) = self.nodes.iter().find(|node| node.vote_count > 1) {
            bail!("{} has {} votes; a node has 0 or 1", node.name, node.vote_count);
        }
        let template_engine = TemplateEngine::new(&BTreeMap::new());
        let scripts = self.command_overrides.iter().map(
            |(name, CommandOverride::OnNode(script) | CommandOverride::Local { local_script: script })| {
                (name.as_str(), script)
            },
        );
        for (name, script) in scripts.chain(self.exec_template.iter().map(|exec_template| ("exec", exec_template))) {
            template_engine.list_variables(script).map_err(|(_, message)| anyhow!("`{name}`: {message}"))?;
        }
        Ok(())
    }

    /// Validates `commands` and `exec` against `runbook`. A misspelled command name would otherwise be ignored.
    pub fn validate_against_runbook(&self, runbook: &Runbook) -> anyhow::Result<()> {
        let known_names = [runbook.list_command_names(), vec![LOGS_COMMAND.into(), CONFIG_COMMAND.into()]].concat();
        if let Some(name) = self.command_overrides.keys().find(|name| !known_names.contains(name)) {
            bail!(
                "the cluster file replaces `{name}`, but the runbook has no such command; {}",
                suggest_name(name, known_names)
            );
        }
        let exec_command = self.exec_template.as_deref().map(|exec_command| {
            ("exec", CommandTemplate { local_script: Some(exec_command.into()), ..CommandTemplate::default() })
        });
        for (name, command) in self
            .command_overrides
            .keys()
            .filter_map(|name| Some((name.as_str(), self.get_command_override(name)?)))
            .chain(exec_command)
        {
            if let Some(diagnostic) = crate::engine::runbook::check_command(runbook, &command).first() {
                bail!("the cluster file's `{name}`: {}; {}", diagnostic.message, diagnostic.hint);
            }
        }
        Ok(())
    }

    pub fn find_node(&self, predicate: impl Fn(&Address) -> bool) -> Option<&ClusterFileNode> {
        self.nodes.iter().find(|node| predicate(&node.url.address))
    }

    pub fn get_declared_membership(&self) -> DeclaredMembership {
        let voters =
            self.nodes.iter().filter(|node| node.vote_count > 0).map(|node| node.url.address.clone()).collect();
        DeclaredMembership { name: self.name.clone(), identity: self.identity.clone(), voters }
    }

    pub fn list_poll_targets(&self) -> Vec<PollTarget> {
        let to_poll_target = |node: &ClusterFileNode| {
            let name = crate::util::text::truncate_line(&node.name, 100);
            let profile = NodeProfile {
                name,
                can_vote: Some(node.vote_count > 0),
                zone: node.zone.clone(),
                ..NodeProfile::default()
            };
            PollTarget { cached_profile: Some(profile), ..PollTarget::new(node.url.clone(), true) }
        };
        self.nodes.iter().map(to_poll_target).collect()
    }

    /// Renders a cluster file that lists the responding nodes of `diagnosis`.
    pub fn render_toml(diagnosis: &Diagnosis, config: &IncidentConfig) -> anyhow::Result<String> {
        let member_nodes =
            diagnosis.nodes.iter().filter(|node| node.status == NodeStatus::Responded).map(|node| ClusterFileNode {
                name: node.get_name().into(),
                url: node.get_endpoint(),
                vote_count: u8::from(node.profile.can_vote == Some(true)),
                zone: node.profile.zone.clone(),
                host: None,
                variables: BTreeMap::new(),
            });
        // `password_command` is omitted, because it may contain the password.
        let password_file = config.auth_options.password_file.as_ref().map(std::path::absolute).transpose()?;
        let mut auth = AuthOptions { password_command: None, password_file, ..config.auth_options.clone() };
        if !auth.is_empty() && auth.count_password_sources() == 0 {
            auth.password_env = Some(PASSWORD_ENV.into());
        }
        let cluster_file = Self {
            name: diagnosis.cluster_name.clone(),
            identity: diagnosis
                .sides
                .first()
                .and_then(|side| side.identity.clone())
                .filter(|identity| identity != EMPTY_IDENTITY),
            options: config.options.clone(),
            auth,
            connection_options: config.connection_options.clone(),
            nodes: member_nodes.collect(),
            ..Self::default()
        };
        Ok(format!("{EXEC_HELP_COMMENT}{}{COMMANDS_HELP_COMMENT}", toml::to_string(&cluster_file)?))
    }
}

/// The `[commands]` keys that override the collection of logs and of configuration.
pub const LOGS_COMMAND: &str = "logs";
pub const CONFIG_COMMAND: &str = "config";

impl HostCommands for ClusterFile {
    fn get_command_override(&self, name: &str) -> Option<CommandTemplate> {
        let to_source = |script: &String| Some(TemplateSource::from(script.as_str()));
        Some(match self.command_overrides.get(name)? {
            CommandOverride::OnNode(script) => {
                CommandTemplate { node_script: to_source(script), ..CommandTemplate::default() }
            }
            CommandOverride::Local { local_script } => {
                CommandTemplate { local_script: to_source(local_script), ..CommandTemplate::default() }
            }
        })
    }

    fn build_exec_request(
        &self,
        template_engine: &TemplateEngine,
        script: &str,
        context: &Value,
    ) -> Result<Option<TransportRequest>, RenderError> {
        let Some(exec_command) = &self.exec_template else {
            return Ok(None);
        };
        if ["name", "host"]
            .iter()
            .any(|key| context.get_attr(key).is_ok_and(|value| value.to_string().starts_with('-')))
        {
            return Err(RenderError::OptionLikeHost);
        }
        let exec_command = template_engine
            .render_template(EscapeMode::Shell, exec_command, context)
            .map_err(RenderError::ExecTemplate)?;
        let mut argv = shlex::split(&exec_command).ok_or(RenderError::UnclosedExecQuote)?;
        // ssh joins its arguments into a shell command, so `script` needs quoting; kubectl and docker do not.
        let is_ssh = argv.iter().any(|argument| Path::new(argument).file_name().is_some_and(|name| name == "ssh"));
        argv.extend(["sh".into(), "-c".into(), if is_ssh { quote_shell_word(script) } else { script.into() }]);
        Ok(Some(TransportRequest::Command { argv }))
    }

    fn find_host_variables(&self, node: &NodeReport) -> Option<HostVariables<'_>> {
        let ClusterFileNode { name, host, variables, .. } = self.find_node(|address| node.has_address(address))?;
        Some(HostVariables { name, host, variables })
    }
}
