//! Probes connectivity from this machine to a member: DNS, TCP, TLS and one request.

use crate::{
    engine::{poll::PollResult, preflight::connectivity::ConnectivityResult},
    model::{
        address::{Address, Endpoint},
        request::{RequestOutcome, TransportFailure, TransportRequest},
    },
    transport::{Connector, Transport, socket},
};
use std::time::{Duration, Instant};

pub struct ConnectivityProber<'a> {
    pub poll_result: &'a PollResult,
    pub connector: &'a Connector,
    pub transport: &'a dyn Transport,
    pub timeout: Duration,
}

impl ConnectivityProber<'_> {
    pub async fn probe_member(&self, endpoint: &Endpoint, readiness_request: TransportRequest) -> ConnectivityResult {
        let (address, mut stage_timings) = (&endpoint.address, Vec::new());
        let mut exchanges = self
            .poll_result
            .capture
            .exchanges
            .iter()
            .filter(|exchange| exchange.probe_request.endpoint.address == *address);
        // Reuse a failure from the poll, to avoid waiting for the same timeout twice.
        let error = match exchanges.next().map(|exchange| &exchange.outcome) {
            Some(RequestOutcome::Failed(failure)) => Some(failure.to_string()),
            _ => match tokio::time::timeout(
                self.timeout,
                self.run_stages(address, readiness_request, &mut stage_timings),
            )
            .await
            {
                Ok(result) => result.err().map(|failure| failure.to_string()),
                Err(_) => Some(format!(
                    "no response in {:.1} s, after {}",
                    self.timeout.as_secs_f32(),
                    stage_timings.last().map_or("nothing", |stage| stage.0)
                )),
            },
        };
        ConnectivityResult { address: address.clone(), stages: stage_timings, error }
    }

    async fn run_stages(
        &self,
        address: &Address,
        readiness_request: TransportRequest,
        stage_timings: &mut Vec<(&'static str, u64)>,
    ) -> Result<(), TransportFailure> {
        let (login, mut stage_started_at) = (&self.connector.login, Instant::now());
        let mut record_stage = |stage| {
            stage_timings
                .push((stage, std::mem::replace(&mut stage_started_at, Instant::now()).elapsed().as_millis() as u64))
        };
        if login.connection_options.proxy.is_none() {
            socket::resolve_address(address).await?;
            record_stage("DNS");
        }
        let stream = socket::connect_tcp(address, &login.connection_options).await?;
        record_stage("TCP");
        if login.uses_tls() {
            self.connector.start_tls(address, stream).await?;
            record_stage("TLS");
        }
        if let RequestOutcome::Failed(failure) = self.transport.send_request(readiness_request, self.timeout).await {
            return Err(failure);
        }
        record_stage("hello");
        Ok(())
    }
}
