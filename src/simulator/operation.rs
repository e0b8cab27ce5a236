//! The operations that a scenario or a trainee can apply to the simulated cluster.

use super::NodeOperation;
use crate::util::text::suggest_name;

/// Longer waits would only make a drill slow to start.
const MAX_WAIT_SECONDS: u64 = 3600;
const COMMON_OPERATIONS: [&str; 11] =
    ["wait", "cut", "block", "heal", "clients", "stop", "start", "restart", "pause", "resume", "destroy"];

/// An invalid value in a drill file.
#[derive(Debug, thiserror::Error)]
pub enum DrillValueError {
    #[error("unknown action `{keyword}`")]
    UnknownAction { keyword: String, hint: String },
    #[error("there is no node `{node_id}`")]
    UnknownNode { node_id: String, hint: String },
    #[error("there is no `{name}`")]
    UnknownVariable { name: String, hint: String },
    #[error("`{keyword}` takes one node")]
    ExpectedOneNode { keyword: String, example_id: String },
    #[error("`cut` takes two groups of nodes")]
    ExpectedTwoGroups,
    #[error("`heal` takes no nodes")]
    ExpectedNoNodes,
    #[error("`{0}` is not a duration of at most 1h")]
    InvalidDuration(String),
    #[error("{0}")]
    InvalidTemplate(String),
}

impl DrillValueError {
    pub fn format_hint(&self) -> String {
        match self {
            Self::UnknownAction { hint, .. } | Self::UnknownNode { hint, .. } | Self::UnknownVariable { hint, .. } => {
                hint.clone()
            }
            Self::ExpectedOneNode { keyword, example_id } => format!("write `{keyword} {example_id}`"),
            Self::ExpectedTwoGroups => "write `cut a / b c`".into(),
            Self::ExpectedNoNodes => "it repairs every link".into(),
            Self::InvalidDuration(_) => "write `90s` or `4m`".into(),
            Self::InvalidTemplate(_) => "a node is written `{{ a }}`".into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DrillOperation {
    Wait(u64),
    /// Breaks every link between the two groups.
    Partition(Vec<usize>, Vec<usize>),
    /// Makes a node unreachable from the clients and the trainee, but not from its peers.
    Block(usize),
    Heal,
    /// Routes most client writes to these nodes. An empty list stops the clients.
    RouteClients(Vec<usize>),
    Stop(usize),
    Start(usize),
    Restart(usize),
    Pause(usize),
    Resume(usize),
    Destroy(usize),
    /// Stops the node, applies the named system-specific operation, and starts the node.
    NodeOperation(&'static str, usize),
}

impl DrillOperation {
    /// Parses a `line` such as `cut a / b c`.
    pub fn parse_line(
        line: &str,
        node_ids: &[String],
        node_operations: &'static [NodeOperation],
    ) -> Result<Self, DrillValueError> {
        let (keyword, arguments) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        let parse_nodes = |node_list: &str| {
            node_list
                .split([' ', ',', '\t'])
                .filter(|node_id| !node_id.is_empty())
                .map(|node_id| find_node_index(node_id, node_ids))
                .collect::<Result<Vec<_>, _>>()
        };
        let parse_single_node = || match parse_nodes(arguments)?.as_slice() {
            [node_index] => Ok(*node_index),
            _ => Err(DrillValueError::ExpectedOneNode {
                keyword: keyword.into(),
                example_id: node_ids.first().map_or("a", String::as_str).into(),
            }),
        };
        Ok(match keyword {
            "wait" => Self::Wait(parse_seconds(arguments)?),
            "cut" => {
                let (first_list, second_list) = arguments.split_once('/').ok_or(DrillValueError::ExpectedTwoGroups)?;
                let (first_group, second_group) = (parse_nodes(first_list)?, parse_nodes(second_list)?);
                if first_group.is_empty() || second_group.is_empty() {
                    return Err(DrillValueError::ExpectedTwoGroups);
                }
                Self::Partition(first_group, second_group)
            }
            "heal" if arguments.is_empty() => Self::Heal,
            "heal" => return Err(DrillValueError::ExpectedNoNodes),
            "clients" => Self::RouteClients(parse_nodes(arguments)?),
            "block" => Self::Block(parse_single_node()?),
            "stop" => Self::Stop(parse_single_node()?),
            "start" => Self::Start(parse_single_node()?),
            "restart" => Self::Restart(parse_single_node()?),
            "pause" => Self::Pause(parse_single_node()?),
            "resume" => Self::Resume(parse_single_node()?),
            "destroy" => Self::Destroy(parse_single_node()?),
            _ => match node_operations.iter().find(|operation| operation.name == keyword) {
                Some(operation) => Self::NodeOperation(operation.name, parse_single_node()?),
                None => {
                    let operation_names =
                        COMMON_OPERATIONS.into_iter().chain(node_operations.iter().map(|operation| operation.name));
                    let hint = suggest_name(keyword, operation_names);
                    return Err(DrillValueError::UnknownAction { keyword: keyword.into(), hint });
                }
            },
        })
    }
}

pub fn find_node_index(node_id: &str, node_ids: &[String]) -> Result<usize, DrillValueError> {
    node_ids
        .iter()
        .position(|candidate_id| candidate_id == node_id)
        .ok_or_else(|| DrillValueError::UnknownNode { node_id: node_id.into(), hint: suggest_name(node_id, node_ids) })
}

pub fn parse_seconds(text: &str) -> Result<u64, DrillValueError> {
    let duration = humantime::parse_duration(text.trim())
        .ok()
        .map(|duration| duration.as_secs())
        .filter(|&duration| duration <= MAX_WAIT_SECONDS);
    duration.ok_or_else(|| DrillValueError::InvalidDuration(text.trim().into()))
}
