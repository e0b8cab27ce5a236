//! The I/O boundary: sends a typed request to a node or a local command, and returns its outcome. It never refers to a
//! runbook or an incident, and never runs a record operation.

pub mod auth;
mod command;
pub mod four_letter_command;
pub mod grpc;
pub mod http;
mod live;
mod login;
pub mod mongo;
mod resolver;
pub mod socket;
pub mod tls;

pub use command::MAX_OUTPUT_BYTES;
pub use live::LiveTransport;
pub use login::{AuthToken, Credentials, LoginConfig, TokenProvider};
pub use resolver::{ParsedTargets, TargetResolver};
pub use socket::Connector;

use crate::model::request::{RequestOutcome, TransportRequest, UtcTime};
use futures_util::future::BoxFuture;
use std::time::Duration;

/// Well above the size of the largest filtered response from a real cluster.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

pub trait Transport: Send + Sync {
    /// Sends `request`. Returns the redacted response, or `RequestOutcome::Failed` on an error or after `timeout`.
    fn send_request(&self, request: TransportRequest, timeout: Duration) -> BoxFuture<'static, RequestOutcome>;
    fn get_current_time(&self) -> UtcTime;
    fn sleep_for(&self, duration: Duration) -> BoxFuture<'static, ()>;
}
