//! Per-node values that runbook templates read as `node.facts` to render commands.

use super::{
    capabilities::EsCapability,
    discovery,
    endpoint_responses::NodeStateResponse,
    replies::{EsClusterSettings, EsNodeInfo, EsSettings},
};
use crate::model::address::Address;
use serde::{Deserialize, Serialize};

const QUORUM_SETTING: &str = "discovery.zen.minimum_master_nodes";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EsFacts {
    /// "elasticsearch" or "opensearch": the name of the service, its programs and its yml file.
    #[serde(rename = "program")]
    pub program_name: String,
    pub version: String,
    /// Whether the node uses Zen discovery (before 7.0), which has `minimum_master_nodes` and no terms.
    #[serde(rename = "zen")]
    pub is_zen: bool,
    #[serde(rename = "run_by")]
    pub launch_method: EsLaunchMethod,
    pub pid: Option<u32>,
    pub pid_file: Option<String>,
    #[serde(rename = "home")]
    pub home_directory: Option<String>,
    #[serde(rename = "config_dir")]
    pub config_directory: Option<String>,
    #[serde(rename = "log_dir")]
    pub log_directory: Option<String>,
    #[serde(rename = "data_dirs")]
    pub data_directories: Vec<String>,
    /// The first entry of `path.repo`.
    #[serde(rename = "repo_dir")]
    pub repository_directory: Option<String>,
    pub http_address: Option<Address>,
    pub transport_host: Option<String>,
    pub transport_port: Option<u16>,
    pub seeds: Vec<Address>,
    /// `cluster.initial_master_nodes` as it was when the process started.
    pub bootstrap_nodes: Vec<String>,
    /// The value in effect: the cluster setting, or else `file_quorum`.
    pub minimum_master_nodes: Option<usize>,
    /// The `minimum_master_nodes` with which the process started. It alone decides the first election after a start.
    pub file_quorum: Option<usize>,
    /// The persistent `minimum_master_nodes`, which returns with the recovered state. 0 if unset, `None` if unknown.
    pub persistent_quorum: Option<usize>,
    /// The `discovery.zen.*` keys in the node's configuration.
    pub zen_settings: Vec<String>,
    #[serde(rename = "holds_data")]
    pub is_data_node: bool,
    /// Whether a seed hosts provider or `discovery.type` is set, so that `seeds` may be incomplete.
    #[serde(rename = "seeds_are_provided")]
    pub has_seed_provider: bool,
    /// The prefix of a setting on the command line.
    pub setting_option: String,
    /// The environment variable that selects the configuration directory. `None` if the setting `path.conf` does.
    pub config_variable: Option<String>,
    /// The environment variable that selects the JDK.
    pub java_variable: String,
    pub can_reset_settings: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EsLaunchMethod {
    Systemd,
    Container,
    #[default]
    #[serde(rename = "hand")]
    Manual,
}

impl EsLaunchMethod {
    fn detect_method(node_info: &EsNodeInfo) -> Self {
        // OpenSearch's image reports "tar", but sets this property for its cgroup statistics.
        let has_cgroup_override =
            node_info.jvm.input_arguments.iter().any(|argument| argument.contains(".cgroups.hierarchy.override"));
        match node_info.build_type.as_deref() {
            Some("deb" | "rpm") => Self::Systemd,
            Some("docker") => Self::Container,
            _ if has_cgroup_override => Self::Container,
            None if node_info.settings.get_value("path.home") == Some("/usr/share/elasticsearch") => Self::Systemd,
            _ => Self::Manual,
        }
    }
}

/// Lists the values of the setting `path.NAME`. The packages of 5.x set `default.path.NAME` instead.
fn list_paths(settings: &EsSettings, name: &str) -> Vec<String> {
    let paths = settings.list_values(&[&format!("path.{name}")]);
    if paths.is_empty() { settings.list_values(&[&format!("default.path.{name}")]) } else { paths }
}

/// Returns `None` if only the node's host can tell the directory.
fn find_config_directory(response: NodeStateResponse, launch_method: EsLaunchMethod) -> Option<String> {
    let node_info = response.node_info;
    let mut arguments = node_info.jvm.input_arguments.iter().filter_map(|argument| argument.split_once('='));
    let argument = arguments.find(|(name, _)| ["-Des.path.conf", "-Dopensearch.path.conf"].contains(name));
    let reported_directory = argument.map(|(_, path)| path.into()).or(list_paths(&node_info.settings, "conf").pop());
    reported_directory.or_else(|| match launch_method {
        _ if !response.has_capability(EsCapability::ConfigDirectoryOnStdin) => Some("config".into()),
        EsLaunchMethod::Systemd => Some("/etc/elasticsearch".into()),
        EsLaunchMethod::Container | EsLaunchMethod::Manual => None,
    })
}

impl EsFacts {
    pub fn from_response(response: NodeStateResponse, cluster_settings: Option<&EsClusterSettings>) -> Self {
        let (node_info, settings) = (response.node_info, &response.node_info.settings);
        let program_name = if response.is_opensearch() { "opensearch" } else { "elasticsearch" };
        let home_directory = settings.get_value("path.home");
        let resolve_path = |path: &str| match home_directory {
            _ if path.starts_with('/') => Some(path.trim_end_matches('/').to_owned()).filter(|path| !path.is_empty()),
            Some(home_directory) => Some(format!("{home_directory}/{path}")),
            None => None,
        };
        let mut data_directories = list_paths(settings, "data");
        if data_directories.is_empty() {
            data_directories.push("data".into());
        }
        let is_zen = response.state.get_term().is_none() && !response.has_capability(EsCapability::ClusterCoordination);
        // -1 and an absent setting both mean a quorum of one node.
        let parse_quorum = |text: &str| text.parse().unwrap_or(1).max(1);
        let file_quorum = settings.get_value(QUORUM_SETTING).map_or(1, parse_quorum);
        let dynamic_quorum = cluster_settings.and_then(|settings| settings.get_value(QUORUM_SETTING)).map(parse_quorum);
        let persistent_quorum = cluster_settings
            .filter(|_| is_zen && response.is_state_loaded())
            .map(|settings| settings.persistent.get_value(QUORUM_SETTING).map_or(0, parse_quorum));
        let (transport_address, launch_method) =
            (node_info.list_transport_addresses().pop(), EsLaunchMethod::detect_method(node_info));
        let variable_prefix = if response.is_opensearch() { "OPENSEARCH_" } else { "ES_" };
        let java_prefix = if response.has_capability(EsCapability::OwnJavaHomeVariable) { variable_prefix } else { "" };
        Self {
            program_name: program_name.into(),
            version: response.get_version().into(),
            is_zen,
            launch_method,
            pid: node_info.jvm.pid,
            pid_file: settings.get_value("node.pidfile").or(settings.get_value("pidfile")).and_then(resolve_path),
            home_directory: home_directory.map(Into::into),
            config_directory: find_config_directory(response, launch_method).and_then(|path| resolve_path(&path)),
            log_directory: resolve_path(list_paths(settings, "logs").first().map_or("logs", String::as_str)),
            data_directories: data_directories.iter().filter_map(|path| resolve_path(path)).collect(),
            repository_directory: settings.list_values(&["path.repo"]).first().and_then(|path| resolve_path(path)),
            http_address: node_info.list_http_addresses().pop(),
            transport_host: transport_address.as_ref().map(Address::format_host),
            transport_port: transport_address.map(|address| address.port),
            seeds: discovery::list_seeds(node_info),
            zen_settings: settings.list_keys().filter(|key| key.starts_with("discovery.zen.")).cloned().collect(),
            is_data_node: node_info.is_data_node(),
            has_seed_provider: !settings
                .list_values(&["discovery.seed_providers", "discovery.zen.hosts_provider", "discovery.type"])
                .is_empty(),
            bootstrap_nodes: settings
                .list_values(&["cluster.initial_master_nodes", "cluster.initial_cluster_manager_nodes"]),
            minimum_master_nodes: is_zen.then(|| dynamic_quorum.unwrap_or(file_quorum)),
            file_quorum: is_zen.then_some(file_quorum),
            persistent_quorum,
            setting_option: if response.has_capability(EsCapability::SettingOptionE) { "-E" } else { "--" }.into(),
            config_variable: response
                .has_capability(EsCapability::ConfigDirectoryVariable)
                .then(|| format!("{variable_prefix}PATH_CONF")),
            java_variable: format!("{java_prefix}JAVA_HOME"),
            can_reset_settings: response.has_capability(EsCapability::NullResetsSetting),
        }
    }
}

impl crate::model::view::SystemFacts for EsFacts {}
