//! HTTP client for salvage and restore, with timeouts, retries of transient errors and version detection.

use super::{
    capabilities::{EsCapability, EsVersion},
    replies::{EsNodeInfo, EsNodesResponse, EsRootResponse},
};
use crate::{
    model::{
        records::RecordSource,
        request::{HttpMethod, HttpRequest},
    },
    transport::{LoginConfig, http},
    util::text::truncate_line,
};
use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::time::Duration;
use tokio::sync::OnceCell;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_DELAYS: [Duration; 3] = [Duration::from_millis(100), Duration::from_millis(500), Duration::from_secs(2)];

pub struct EsRestClient {
    http_client: http::HttpClient,
    pub source: RecordSource,
    version: OnceCell<EsVersion>,
}

pub struct EsHttpResponse {
    pub status: u16,
    pub body: Vec<u8>,
}

impl EsHttpResponse {
    /// Formats the HTTP status and the error reason in the body.
    pub fn format_error(&self) -> String {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        format_error(self.status, &body["error"])
    }

    pub fn into_body(self) -> Result<Vec<u8>> {
        ensure!(self.status == 200, self.format_error());
        Ok(self.body)
    }

    pub fn parse_body<T: DeserializeOwned>(self) -> Result<T> {
        Ok(serde_json::from_slice(&self.into_body()?)?)
    }
}

pub fn is_transient_status(status: u16) -> bool {
    matches!(status, 429 | 502..=504)
}

pub fn encode_component(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub fn format_reason(error: &Value) -> String {
    let reason = error["root_cause"][0]["reason"].as_str().or(error["reason"].as_str()).or(error.as_str());
    truncate_line(reason.unwrap_or_default(), 200)
}

pub fn format_error(status: u16, error: &Value) -> String {
    format!("HTTP {status} {}", format_reason(error)).trim_end().into()
}

impl EsRestClient {
    pub fn new(source: &RecordSource, login: &LoginConfig) -> Self {
        Self { http_client: http::HttpClient::new(login.clone()), source: source.clone(), version: OnceCell::new() }
    }

    pub async fn send_request_once(
        &self,
        method: HttpMethod,
        path: &str,
        body: Option<String>,
    ) -> Result<EsHttpResponse> {
        let response = self.http_client.fetch_raw_response(HttpRequest::new(&self.source.endpoint, method, path, body));
        let (status, body) = tokio::time::timeout(REQUEST_TIMEOUT, response)
            .await
            .with_context(|| format!("no response within {} s", REQUEST_TIMEOUT.as_secs()))?
            .map_err(|failure| anyhow!(failure.detail))?;
        Ok(EsHttpResponse { status, body })
    }

    /// Sends the request, and retries after each of `RETRY_DELAYS` while the status is transient.
    pub async fn send_request(&self, method: HttpMethod, path: &str, body: Option<&Value>) -> Result<EsHttpResponse> {
        let mut retry_delays = RETRY_DELAYS.into_iter();
        loop {
            let response = self.send_request_once(method, path, body.map(Value::to_string)).await?;
            match retry_delays.next().filter(|_| is_transient_status(response.status)) {
                Some(delay) => tokio::time::sleep(delay).await,
                None => return Ok(response),
            }
        }
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send_request(HttpMethod::Get, path, None).await?.parse_body()
    }

    pub async fn get_version(&self) -> Result<EsVersion> {
        let read_version = async || {
            // Up to 6.8, a node without a master returns its normal `GET /` body with status 503.
            let response = self.send_request_once(HttpMethod::Get, "/", None).await?;
            let (number, is_opensearch) = if response.status == 405 {
                // Elasticsearch 8 serves `GET /` from the module `rest-root`, which a minimal build lacks.
                let response: EsNodesResponse<EsNodeInfo> =
                    self.get_json("/_nodes/_local/os?filter_path=nodes.*.name,nodes.*.version").await?;
                (response.nodes.into_values().find_map(|node| node.version).unwrap_or_default(), false)
            } else {
                let root: EsRootResponse = match serde_json::from_slice(&response.body) {
                    Ok(root) => root,
                    Err(_) => self.get_json("/").await?,
                };
                (root.version.number.clone(), root.is_opensearch())
            };
            EsVersion::parse(&number, is_opensearch)
                .with_context(|| format!("the server reports the invalid version {:?}", truncate_line(&number, 40)))
        };
        self.version.get_or_try_init(read_version).await.copied()
    }

    /// Returns `None` until `get_version` has succeeded.
    pub fn get_cached_version(&self) -> Option<EsVersion> {
        self.version.get().copied()
    }

    pub async fn has_capability(&self, capability: EsCapability) -> Result<bool> {
        Ok(self.get_version().await?.has_capability(capability))
    }

    /// Formats `source.node_ids` as a comma-separated, percent-encoded URL component.
    pub fn format_node_ids(&self) -> String {
        self.source.node_ids.iter().map(|id| encode_component(&id.0)).join(",")
    }
}
