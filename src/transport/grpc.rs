//! gRPC calls with one request message, whose responses are read in parts of bounded size.

use super::{AuthToken, Connector, LoginConfig, login::send_with_token, socket};
use crate::{
    model::{
        address::Endpoint,
        request::{HttpMethod, HttpRequest},
    },
    util::text::truncate_line,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::{RecvStream, client::SendRequest};
use http::HeaderMap;
use secrecy::ExposeSecret;
use std::sync::Arc;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;

/// A compression flag and a 32-bit length precede each message.
const PREFIX_BYTES: usize = 5;
const PART_BYTES: usize = 256 << 10;
const MAX_FIELD_BYTES: usize = 256 << 20;
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// Above the sum of all stream windows, so that an unread stream cannot block another.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

/// A status other than OK.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct GrpcStatus {
    pub code: u32,
    pub message: String,
}

impl GrpcStatus {
    pub const INVALID_ARGUMENT: u32 = 3;
    pub const PERMISSION_DENIED: u32 = 7;
    pub const RESOURCE_EXHAUSTED: u32 = 8;
    pub const OUT_OF_RANGE: u32 = 11;
    pub const UNAVAILABLE: u32 = 14;
    const UNAUTHENTICATED: u32 = 16;

    pub fn has_code(error: &anyhow::Error, code: u32) -> bool {
        error.downcast_ref::<Self>().is_some_and(|status| status.code == code)
    }
}

/// Returns whether `headers` has a status, and an error if that is not OK.
fn check_status(headers: &HeaderMap) -> Result<bool> {
    let Some(code) = headers.get("grpc-status") else { return Ok(false) };
    let code = code.to_str()?.parse().context("grpc-status is not a number")?;
    let message = headers.get("grpc-message").map_or(&[][..], |message| message.as_bytes());
    let message = truncate_line(&percent_encoding::percent_decode(message).decode_utf8_lossy(), 160);
    ensure!(code == 0, GrpcStatus { code, message });
    Ok(true)
}

/// One HTTP/2 connection, opened on first use and again after it closes.
pub struct GrpcChannel {
    connector: Connector,
    endpoint: Endpoint,
    base_url: String,
    sender: Mutex<Option<SendRequest<Bytes>>>,
}

impl GrpcChannel {
    pub fn new(endpoint: &Endpoint, login: &LoginConfig) -> Self {
        Self {
            connector: Connector::new(login.clone()),
            endpoint: endpoint.clone(),
            base_url: HttpRequest::new(endpoint, HttpMethod::Post, "", None).format_url(login.uses_tls()),
            sender: Mutex::default(),
        }
    }

    async fn open_connection(&self) -> Result<SendRequest<Bytes>> {
        let address = &self.endpoint.address;
        let socket = socket::connect_tcp(address, &self.connector.login.connection_options).await;
        let socket = socket.map_err(|failure| anyhow!("{failure}"))?;
        socket.set_nodelay(true)?;
        let stream: Box<dyn socket::AsyncStream> = if self.base_url.starts_with("https") {
            let mut config =
                Arc::unwrap_or_clone(self.connector.get_tls_config().map_err(|failure| anyhow!("{failure}"))?);
            config.alpn_protocols = vec![b"h2".into()];
            let stream =
                TlsConnector::from(Arc::new(config)).connect(address.format_host().try_into()?, socket).await?;
            ensure!(stream.get_ref().1.alpn_protocol().is_some(), "{address} did not negotiate HTTP/2");
            Box::new(stream)
        } else {
            Box::new(socket)
        };
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .enable_push(false)
            .handshake(stream)
            .await?;
        // The task ends when the last sender and stream are dropped.
        tokio::spawn(connection);
        Ok(sender)
    }

    async fn get_ready_sender(&self) -> Result<SendRequest<Bytes>> {
        let mut cached_sender = self.sender.lock().await;
        if let Some(sender) = cached_sender.clone()
            && let Ok(sender) = sender.ready().await
        {
            return Ok(sender);
        }
        Ok(cached_sender.insert(self.open_connection().await?).clone().ready().await?)
    }

    /// Returns when the response headers have arrived. `method` is `/package.Service/Method`.
    pub async fn send_request(&self, method: &str, message: &impl prost::Message) -> Result<GrpcResponse> {
        let login = &self.connector.login;
        let send_request = |token| self.send_request_with_token(method, message, token);
        let Some(provider) = &login.token_provider else { return send_request(login.token.clone()).await };
        let is_token_stale = |result: &Result<GrpcResponse>| {
            result.as_ref().is_err_and(|error| GrpcStatus::has_code(error, GrpcStatus::UNAUTHENTICATED))
        };
        Box::pin(send_with_token(provider, &self.endpoint, send_request, is_token_stale)).await
    }

    async fn send_request_with_token(
        &self,
        method: &str,
        message: &impl prost::Message,
        token: Option<AuthToken>,
    ) -> Result<GrpcResponse> {
        let message_length = message.encoded_len();
        let mut body = Vec::with_capacity(PREFIX_BYTES + message_length);
        body.put_u8(0);
        body.put_u32(message_length.try_into()?);
        message.encode(&mut body)?;
        let mut request = http::Request::post(format!("{}{method}", self.base_url))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        if let Some(token) = token {
            request = request.header("authorization", token.0.expose_secret());
        }
        let (response, mut request_body) = self.get_ready_sender().await?.send_request(request.body(())?, false)?;
        // A server may reject a request before reading the body, so report its status before a send error.
        let send_result = request_body.send_data(body.into(), true);
        let (head, body) = response.await?.into_parts();
        check_status(&head.headers)?;
        send_result?;
        let is_grpc =
            head.headers.get("content-type").is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
        ensure!(head.status.is_success() && is_grpc, "the response is not gRPC (HTTP {})", head.status);
        Ok(GrpcResponse { body, splitter: MessageSplitter::default() })
    }
}

/// Whole top-level fields of a message. Protobuf defines a message as the merge of such parts, so each decodes alone.
pub struct MessagePart<T = Bytes> {
    pub content: T,
    pub is_last: bool,
}

pub struct GrpcResponse {
    body: RecvStream,
    splitter: MessageSplitter,
}

impl GrpcResponse {
    /// Returns `None` after the last message, if the status is OK.
    pub async fn read_part(&mut self) -> Result<Option<MessagePart>> {
        loop {
            if let Some(part) = self.splitter.take_part()? {
                return Ok(Some(part));
            }
            let Some(chunk) = self.body.data().await.transpose()? else {
                let has_status = check_status(&self.body.trailers().await?.unwrap_or_default())?;
                ensure!(has_status && self.splitter.is_empty(), "the gRPC response is truncated");
                return Ok(None);
            };
            self.body.flow_control().release_capacity(chunk.len())?;
            self.splitter.buffer.extend_from_slice(&chunk);
        }
    }
}

#[derive(Default)]
struct MessageSplitter {
    buffer: BytesMut,
    /// The number of bytes of the current message not yet returned in a part; `None` between messages.
    remaining_bytes: Option<usize>,
}

impl MessageSplitter {
    fn is_empty(&self) -> bool {
        self.buffer.is_empty() && self.remaining_bytes.is_none()
    }

    /// Returns `None` if it needs more input.
    fn take_part(&mut self) -> Result<Option<MessagePart>> {
        let remaining_bytes = match self.remaining_bytes {
            Some(remaining_bytes) => remaining_bytes,
            None if self.buffer.len() < PREFIX_BYTES => return Ok(None),
            None => {
                ensure!(self.buffer.get_u8() == 0, "the gRPC message is compressed");
                *self.remaining_bytes.insert(self.buffer.get_u32().try_into()?)
            }
        };
        let is_last = self.buffer.len() >= remaining_bytes;
        let mut part_length = if is_last { remaining_bytes } else { 0 };
        if !is_last {
            while self.buffer.len() >= PART_BYTES
                && let Some(field_length) = measure_field(&self.buffer[part_length..])?
            {
                part_length += field_length;
            }
            if part_length == 0 {
                ensure!(self.buffer.len() < MAX_FIELD_BYTES, "a protobuf field exceeds {MAX_FIELD_BYTES} bytes");
                return Ok(None);
            }
        }
        self.remaining_bytes = (!is_last).then(|| remaining_bytes - part_length);
        Ok(Some(MessagePart { content: self.buffer.split_to(part_length).freeze(), is_last }))
    }
}

/// Returns the encoded length of the first field in `bytes`, or `None` if it is incomplete.
fn measure_field(bytes: &[u8]) -> Result<Option<usize>> {
    let mut unread_bytes = bytes;
    let mut read_varint = || prost::decode_length_delimiter(&mut unread_bytes).ok();
    let payload_length = match read_varint().map(|tag| tag & 7) {
        None => None,
        Some(0) => read_varint().map(|_| 0),
        Some(1) => Some(8),
        Some(2) => read_varint(),
        Some(5) => Some(4),
        Some(wire_type) => bail!("protobuf wire type {wire_type} is unsupported"),
    };
    Ok(payload_length
        .filter(|&length| length <= unread_bytes.len())
        .map(|length| bytes.len() - unread_bytes.len() + length))
}

#[cfg(test)]
mod tests {
    use super::*;
    use prost::Message;

    #[derive(Clone, PartialEq, Message)]
    struct SampleMessage {
        #[prost(bytes = "vec", repeated, tag = "2")]
        values: Vec<Vec<u8>>,
        #[prost(uint64, tag = "300")]
        count: u64,
    }

    #[test]
    fn splits_large_messages_into_bounded_mergeable_parts() {
        let sample = SampleMessage { values: (0..200).map(|index| vec![index; 9_973]).collect(), count: u64::MAX };
        let expected = [sample.clone(), SampleMessage::default(), sample];
        let mut input = Vec::new();
        for message in &expected {
            input.put_u8(0);
            input.put_u32(message.encoded_len() as u32);
            message.encode(&mut input).unwrap();
        }
        for chunk_length in [3, 16_384] {
            let (mut splitter, mut merged_message, mut actual) =
                (MessageSplitter::default(), SampleMessage::default(), Vec::new());
            for chunk in input.chunks(chunk_length) {
                splitter.buffer.extend_from_slice(chunk);
                while let Some(part) = splitter.take_part().unwrap() {
                    assert!(part.content.len() < PART_BYTES + chunk_length);
                    merged_message.merge(part.content).unwrap();
                    actual.extend(part.is_last.then(|| std::mem::take(&mut merged_message)));
                }
            }
            assert!(splitter.is_empty() && actual == expected);
        }
    }

    #[test]
    fn reports_malformed_fields_as_incomplete_or_invalid() {
        assert_eq!(measure_field(&[0x12, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1]).unwrap(), None);
        assert_eq!(measure_field(&[0x08, 0x80]).unwrap(), None);
        assert!(measure_field(&[0x0b]).is_err());
    }
}
