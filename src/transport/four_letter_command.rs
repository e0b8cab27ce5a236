//! Sends a ZooKeeper four-letter command over TCP, and reads the response until the connection closes.

use super::{Connector, tls};
use crate::{
    model::{
        address::Address,
        request::{FailureStage, RequestOutcome, STATUS_OK, TransportFailure},
    },
    util::redact,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// 100 times the size of the largest real response.
const MAX_RESPONSE_BYTES: usize = 4 << 20;
/// The first bytes of a TLS alert record.
const TLS_ALERT: [u8; 2] = [21, 3];

pub async fn send_command(connector: &Connector, address: &Address, command: &str) -> RequestOutcome {
    let mut stream = match connector.open_stream(address).await {
        Ok(stream) => stream,
        Err(failure) => return RequestOutcome::Failed(failure),
    };
    let mut bytes = Vec::new();
    let exchange = async {
        stream.write_all(command.as_bytes()).await?;
        stream.take(MAX_RESPONSE_BYTES as u64 + 1).read_to_end(&mut bytes).await
    };
    match exchange.await {
        Ok(length) if length > MAX_RESPONSE_BYTES => {
            RequestOutcome::Failed(TransportFailure::from_size_limit(MAX_RESPONSE_BYTES))
        }
        Ok(_) if bytes.starts_with(&TLS_ALERT) => {
            RequestOutcome::new_failure(FailureStage::Tls, "this port requires TLS; give --ca")
        }
        Ok(_) => RequestOutcome::Response {
            status: STATUS_OK,
            body: redact::mask_secrets(&String::from_utf8_lossy(&bytes)).into(),
        },
        Err(error) => RequestOutcome::Failed(
            tls::classify_error(&error.to_string())
                .unwrap_or(TransportFailure::new(FailureStage::Response, format!("the connection failed ({error})"))),
        ),
    }
}
