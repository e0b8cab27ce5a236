//! A typed request and its outcome.

use super::{
    action::ActionKind,
    address::{Address, Endpoint, Scheme},
    records::RecordOperation,
};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt, sync::Arc};

pub type UtcTime = DateTime<Utc>;

/// The statuses assigned to responses in protocols without a status code.
pub const STATUS_OK: u16 = 200;
pub const STATUS_REJECTED: u16 = 400;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum TransportRequest {
    Http(HttpRequest),
    /// A ZooKeeper four-letter command.
    #[serde(rename = "word")]
    FourLetterCommand {
        address: Address,
        #[serde(rename = "word")]
        command: String,
    },
    Mongo(MongoRequest),
    /// Opens a TCP connection and sends nothing.
    Connect {
        address: Address,
    },
    /// A local process. It reaches a node through a program such as `ssh`.
    Command {
        argv: Vec<String>,
    },
    /// A salvage, comparison or restore, which accesses the nodes through `RecordStore`.
    #[serde(rename = "errand")]
    RecordOperation(Box<RecordOperation>),
    /// The effect of a command or a manual action, which the simulator applies in a drill.
    Simulated(SimulatedAction),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SimulatedAction {
    pub name: String,
    /// `None` for a check.
    pub kind: Option<ActionKind>,
    #[serde(rename = "undo")]
    pub is_undo: bool,
    pub nodes: Vec<Address>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HttpRequest {
    pub endpoint: Endpoint,
    pub method: HttpMethod,
    pub path: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// Whether to omit the credentials, because the port is a guess.
    #[serde(rename = "anonymous", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_anonymous: bool,
}

impl HttpRequest {
    pub fn new(endpoint: &Endpoint, method: HttpMethod, path: impl Into<String>, body: Option<String>) -> Self {
        Self { endpoint: endpoint.clone(), method, path: path.into(), body, is_anonymous: false }
    }

    /// `should_use_tls` selects HTTPS if the endpoint's scheme is neither `http` nor `https`.
    pub fn format_url(&self, should_use_tls: bool) -> String {
        let Endpoint { scheme, address } = &self.endpoint;
        let is_secure = *scheme == Scheme::HTTPS || *scheme != Scheme::HTTP && should_use_tls;
        format!("http{}://{address}{}", if is_secure { "s" } else { "" }, self.path)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumString, strum::IntoStaticStr)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum HttpMethod {
    Get,
    Put,
    Post,
    Delete,
}

impl HttpMethod {
    /// Parses a `line` such as "GET /path" into its method and path.
    pub fn parse_request_line(line: &str) -> Option<(Self, &str)> {
        let (method_name, path) = line.trim().split_once(' ')?;
        Some((method_name.parse().ok()?, path.trim())).filter(|(_, path)| path.starts_with('/'))
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl TransportRequest {
    pub fn new_http_get(endpoint: &Endpoint, path: impl Into<String>) -> Self {
        Self::Http(HttpRequest::new(endpoint, HttpMethod::Get, path, None))
    }

    pub fn from_shell_script(script: String) -> Self {
        Self::Command { argv: vec!["sh".into(), "-c".into(), script] }
    }

    /// Returns the destination address; `None` for a request that runs locally.
    pub fn get_address(&self) -> Option<&Address> {
        match self {
            Self::Http(http) => Some(&http.endpoint.address),
            Self::FourLetterCommand { address, .. } | Self::Connect { address } => Some(address),
            Self::Mongo(mongo) => Some(&mongo.address),
            Self::Command { .. } | Self::RecordOperation(_) | Self::Simulated(_) => None,
        }
    }
}

impl fmt::Display for TransportRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Http(http) => write!(f, "{} {}", http.method.as_str(), http.path),
            Self::FourLetterCommand { command, .. } => f.write_str(command),
            Self::Mongo(mongo) => write!(f, "{} {}", mongo.database, mongo.command),
            Self::Connect { .. } => f.write_str("connect"),
            Self::Command { argv } => f.write_str(&argv.join(" ")),
            Self::RecordOperation(_) => f.write_str("record operation"),
            Self::Simulated(action) => f.write_str(&action.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RequestOutcome {
    /// `status` is the HTTP status, a command's exit code, or else `STATUS_OK` or `STATUS_REJECTED`.
    Response {
        status: u16,
        body: Arc<str>,
    },
    Failed(TransportFailure),
}

impl RequestOutcome {
    pub fn new_failure(stage: FailureStage, detail: impl Into<String>) -> Self {
        Self::Failed(TransportFailure::new(stage, detail))
    }

    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Failed(TransportFailure { stage: FailureStage::Timeout, .. }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredFailure")]
pub struct TransportFailure {
    pub stage: FailureStage,
    pub detail: String,
    /// Set only for `FailureStage::Timeout`, and only if the phase is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_phase: Option<TimeoutPhase>,
}

/// The phase of a request that was in progress when it timed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TimeoutPhase {
    Dns,
    Connect,
    Request,
}

#[derive(Deserialize)]
struct StoredFailure {
    stage: FailureStage,
    detail: String,
    #[serde(default)]
    timeout_phase: Option<TimeoutPhase>,
}

/// A capture from an earlier release has the phase only as a prefix of `detail`.
impl From<StoredFailure> for TransportFailure {
    fn from(StoredFailure { stage, detail, timeout_phase }: StoredFailure) -> Self {
        let legacy_phase =
            [("DNS", TimeoutPhase::Dns), ("TCP", TimeoutPhase::Connect), ("request", TimeoutPhase::Request)]
                .into_iter()
                .find_map(|(prefix, phase)| {
                    (stage == FailureStage::Timeout && detail.starts_with(prefix)).then_some(phase)
                });
        Self { stage, detail, timeout_phase: timeout_phase.or(legacy_phase) }
    }
}

impl TransportFailure {
    pub(crate) fn new(stage: FailureStage, detail: impl Into<String>) -> Self {
        Self { stage, detail: detail.into(), timeout_phase: None }
    }

    pub(crate) fn from_size_limit(max_bytes: usize) -> Self {
        Self::new(FailureStage::Response, format!("the response exceeds {} MiB", max_bytes >> 20))
    }
}

/// Formats `stage`, `detail` and the likely fix.
impl fmt::Display for TransportFailure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let detail = &self.detail;
        match self.stage {
            FailureStage::Dns => write!(f, "DNS: {detail}; check its spelling, or give its IP address or --proxy"),
            FailureStage::Refused => write!(f, "TCP: {detail}; check the port, and that the node runs"),
            FailureStage::Unreachable => write!(f, "TCP: {detail}; check the VPN, or use --proxy"),
            FailureStage::Tls => write!(f, "TLS: {detail}"),
            FailureStage::Timeout if self.timeout_phase == Some(TimeoutPhase::Connect) => {
                write!(f, "{detail}; a firewall drops it, or the host is down")
            }
            FailureStage::Timeout if self.timeout_phase == Some(TimeoutPhase::Request) => {
                write!(f, "{detail}; it is paused, or needs a longer --timeout")
            }
            FailureStage::Timeout | FailureStage::Local => f.write_str(detail),
            FailureStage::Response => write!(f, "request: {detail}"),
        }
    }
}

/// The stage at which a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureStage {
    /// The request failed locally, before it was sent.
    #[serde(rename = "here")]
    Local,
    Dns,
    Refused,
    Unreachable,
    Tls,
    Timeout,
    /// The connection succeeded, but the response was truncated, too large or in another protocol.
    #[serde(rename = "reply")]
    Response,
}

/// System-specific connection settings. They contain no secrets.
pub type SystemOptions = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MongoRequest {
    pub address: Address,
    pub database: String,
    /// Extended JSON.
    pub command: String,
    /// Whether to skip authentication, so that a wrong password does not make the member unobservable.
    #[serde(rename = "anonymous")]
    pub is_anonymous: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn selects_timeout_hint_with_or_without_stored_phase() {
        for (stored_json, expected) in [
            (json!({ "stage": "timeout", "detail": "TCP: x" }), "TCP: x; a firewall drops it, or the host is down"),
            (
                json!({ "stage": "timeout", "detail": "request: x" }),
                "request: x; it is paused, or needs a longer --timeout",
            ),
            (
                json!({ "stage": "timeout", "detail": "x", "timeout_phase": "connect" }),
                "x; a firewall drops it, or the host is down",
            ),
            (json!({ "stage": "timeout", "detail": "DNS: x" }), "DNS: x"),
            (json!({ "stage": "here", "detail": "TCP: x" }), "TCP: x"),
        ] {
            let failure: TransportFailure = serde_json::from_value(stored_json).unwrap();
            assert_eq!(failure.to_string(), expected);
            assert_eq!(serde_json::from_value::<TransportFailure>(json!(failure)).unwrap(), failure);
        }
    }
}
