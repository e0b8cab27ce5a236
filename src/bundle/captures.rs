//! The storage format of a capture: a list of exchanges, with each response body in a separate file.

use super::{Bundle, BundleRecorder};
use crate::model::{
    capture::{Capture, Exchange, PollContext, ProbeRequest},
    journal::{BlobCategory, BlobName},
    request::{RequestOutcome, TransportFailure, UtcTime},
};
use anyhow::Context;
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, io, sync::Arc};

#[derive(Serialize, Deserialize)]
struct StoredCapture {
    #[serde(flatten)]
    context: PollContext,
    exchanges: Vec<StoredExchange>,
}

#[derive(Serialize, Deserialize)]
struct StoredExchange {
    #[serde(flatten)]
    request: ProbeRequest,
    #[serde(rename = "sent")]
    sent_at: UtcTime,
    latency_ms: u64,
    outcome: StoredOutcome,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredOutcome {
    #[serde(rename = "reply")]
    Response {
        status: u16,
        body: BlobName,
    },
    Failed(TransportFailure),
}

impl BundleRecorder {
    pub fn store_capture(&mut self, capture: &Capture) -> io::Result<BlobName> {
        let store_exchange = |Exchange { probe_request: request, sent_at, latency_ms, outcome }: &Exchange| {
            let outcome = match outcome {
                RequestOutcome::Response { status, body } => StoredOutcome::Response {
                    status: *status,
                    body: self.store_blob(BlobCategory::Responses, body.as_bytes())?,
                },
                RequestOutcome::Failed(failure) => StoredOutcome::Failed(failure.clone()),
            };
            Ok(StoredExchange { request: request.clone(), sent_at: *sent_at, latency_ms: *latency_ms, outcome })
        };
        let exchanges = capture.exchanges.iter().map(store_exchange).collect::<io::Result<_>>()?;
        self.store_blob(
            BlobCategory::Captures,
            &serde_json::to_vec(&StoredCapture { context: capture.context.clone(), exchanges })?,
        )
    }
}

impl Bundle {
    pub fn load_capture(&self, name: &BlobName) -> anyhow::Result<Capture> {
        let stored_capture: StoredCapture = serde_json::from_str(&self.read_verified_file(name)?)
            .with_context(|| format!("cannot read {}", name.as_str()))?;
        // Many exchanges can have the same response body, so each body is loaded once and shared.
        let mut bodies: HashMap<BlobName, Arc<str>> = HashMap::new();
        let load_exchange = |StoredExchange { request, sent_at, latency_ms, outcome }| {
            let outcome = match outcome {
                StoredOutcome::Response { status, body } => {
                    let text =
                        bodies.get(&body).cloned().map_or_else(|| self.read_verified_file(&body).map(Arc::from), Ok)?;
                    RequestOutcome::Response { status, body: bodies.entry(body).or_insert(text).clone() }
                }
                StoredOutcome::Failed(failure) => RequestOutcome::Failed(failure),
            };
            Ok(Exchange { probe_request: request, sent_at, latency_ms, outcome })
        };
        Ok(Capture {
            context: stored_capture.context,
            exchanges: stored_capture.exchanges.into_iter().map(load_exchange).collect::<anyhow::Result<_>>()?,
        })
    }
}
