//! Implements `Transport` for real nodes.

use super::{LoginConfig, Transport, command, four_letter_command, http, mongo, socket};
use crate::model::{
    address::Address,
    connection_options::ConnectionOptions,
    request::{FailureStage, RequestOutcome, STATUS_OK, TimeoutPhase, TransportFailure, TransportRequest, UtcTime},
};
use futures_util::{FutureExt, future::BoxFuture};
use std::{sync::Arc, time::Duration};

pub struct LiveTransport(Arc<ProtocolClients>);

struct ProtocolClients {
    http: http::HttpClient,
    mongo: mongo::ClientPool,
}

impl LiveTransport {
    pub fn new(login: LoginConfig) -> Self {
        Self(Arc::new(ProtocolClients { http: http::HttpClient::new(login), mongo: mongo::ClientPool::default() }))
    }
}

impl ProtocolClients {
    async fn dispatch_request(&self, request: TransportRequest, timeout: Duration) -> RequestOutcome {
        let connector = &self.http.connector;
        match request {
            TransportRequest::Http(request) => Box::pin(self.http.send_request(request)).await,
            TransportRequest::FourLetterCommand { address, command } => {
                Box::pin(four_letter_command::send_command(connector, &address, &command)).await
            }
            TransportRequest::Mongo(request) => Box::pin(self.mongo.send_request(&request, connector)).await,
            TransportRequest::Command { argv } => Box::pin(command::run_command(&argv, timeout)).await,
            TransportRequest::Connect { address } => {
                let connect_result = Box::pin(socket::connect_tcp(&address, &connector.login.connection_options)).await;
                connect_result.map_or_else(RequestOutcome::Failed, |_| RequestOutcome::Response {
                    status: STATUS_OK,
                    body: "connected".into(),
                })
            }
            TransportRequest::RecordOperation(_) | TransportRequest::Simulated(_) => {
                RequestOutcome::new_failure(FailureStage::Local, "the live transport cannot send this request type")
            }
        }
    }
}

/// After `delay`, opens a second connection to `address` and stores its phase in `timeout_phase`. Never returns.
async fn trace_connection(
    address: Option<Address>,
    options: &ConnectionOptions,
    delay: Duration,
    timeout_phase: &mut Option<TimeoutPhase>,
) {
    tokio::time::sleep(delay).await;
    if let Some(address) = address {
        *timeout_phase = Some(TimeoutPhase::Dns);
        if options.proxy.is_some() || socket::resolve_address(&address).await.is_ok() {
            *timeout_phase = Some(TimeoutPhase::Connect);
            if Box::pin(socket::connect_tcp(&address, options)).await.is_ok() {
                *timeout_phase = Some(TimeoutPhase::Request);
            }
        }
    }
    std::future::pending().await
}

impl Transport for LiveTransport {
    fn send_request(&self, request: TransportRequest, timeout: Duration) -> BoxFuture<'static, RequestOutcome> {
        let clients = self.0.clone();
        let response_future = async move {
            // A command enforces its own timeout, because it has a process group to kill.
            if matches!(request, TransportRequest::Command { .. }) {
                return clients.dispatch_request(request, timeout).await;
            }
            let (address, mut timeout_phase) = (request.get_address().cloned(), None);
            tokio::select! {
                biased;
                outcome = clients.dispatch_request(request, timeout) => return outcome,
                () = tokio::time::sleep(timeout) => {}
                () = trace_connection(address.clone(), &clients.http.connector.login.connection_options, timeout / 2, &mut timeout_phase) => {}
            }
            address.iter().for_each(|address| clients.mongo.evict_client(address));
            let description = match timeout_phase {
                None => "no response",
                Some(TimeoutPhase::Dns) => "DNS: no response for the name",
                Some(TimeoutPhase::Connect) => "TCP: no response to the connection",
                Some(TimeoutPhase::Request) => "request: the port is open, but there was no response",
            };
            let detail = format!("{description} in {:.1} s", timeout.as_secs_f32());
            RequestOutcome::Failed(TransportFailure { stage: FailureStage::Timeout, detail, timeout_phase })
        };
        response_future.boxed()
    }

    fn get_current_time(&self) -> UtcTime {
        chrono::Utc::now()
    }

    fn sleep_for(&self, duration: Duration) -> BoxFuture<'static, ()> {
        tokio::time::sleep(duration).boxed()
    }
}
