//! The pure part of a poll: planning requests and parsing their responses.

use super::{diagnosis, system::SystemAdapter};
use crate::model::{
    address::Address,
    capture::{Capture, Exchange, PollContext, ProbeRequest, REFERENCE_PROBE},
    diagnosis::Diagnosis,
    view::ClusterView,
};
use std::time::Duration;

/// A capture and its diagnosis.
#[derive(Clone, Debug)]
pub struct PollResult {
    pub capture: Capture,
    pub diagnosis: Diagnosis,
}

impl PollResult {
    /// Diagnoses a stored `capture`, with the same result as the live poll.
    pub fn replay_capture(system: &SystemAdapter, capture: Capture) -> Self {
        let mut reader = system.poll_protocol.create_reader(&capture.context);
        for (index, exchange) in capture
            .exchanges
            .iter()
            .enumerate()
            .filter(|(_, exchange)| exchange.probe_request.probe_name != REFERENCE_PROBE)
        {
            reader.ingest_exchange(index, exchange);
        }
        Self::from_reader(reader.as_ref(), capture)
    }

    pub(crate) fn from_reader(reader: &dyn ClusterReader, capture: Capture) -> Self {
        Self { diagnosis: diagnosis::diagnose_cluster(reader.build_view(), &capture), capture }
    }
}

pub trait PollProtocol: Sync {
    fn create_reader(&self, context: &PollContext) -> Box<dyn ClusterReader>;
    /// Whether the response to `probe` is valid for every node in the same state, whichever node returned it.
    fn is_shared_probe(&self, _probe: &str) -> bool {
        false
    }
}

/// Parses the responses of one poll and plans the next requests. It does no I/O and reads no clock.
pub trait ClusterReader: Send {
    /// The requests that are now ready to send. Each is returned once.
    fn plan_requests(&mut self) -> Vec<ScheduledRequest>;
    /// Processes `exchange`, which is at `index` in the capture.
    fn ingest_exchange(&mut self, index: usize, exchange: &Exchange);
    /// Whether a response from `address` could still change the cluster view.
    fn is_response_pending(&self, address: &Address) -> bool;
    /// Depends only on the ingested exchanges, so that a stored capture produces the same view.
    fn build_view(&self) -> ClusterView;
}

pub struct ScheduledRequest {
    pub probe_request: ProbeRequest,
    /// The delay before the request is sent.
    pub delay: Duration,
    /// An upper bound on the timeout, for an address that may be unreachable from this host.
    pub max_wait: Duration,
    /// The maximum age of a cached response, from any node, to the same probe and topic.
    pub cache_ttl: Option<Duration>,
}

impl From<ProbeRequest> for ScheduledRequest {
    fn from(probe_request: ProbeRequest) -> Self {
        Self { probe_request, delay: Duration::ZERO, max_wait: Duration::MAX, cache_ttl: None }
    }
}
