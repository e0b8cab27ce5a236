//! Client that reads and writes the records of one member.
//!
//! It uses gRPC, because the JSON gateway costs the server about ten times the CPU. The gateway is the fallback for a
//! port without gRPC, as with `--listen-client-http-urls` or an HTTP/1 proxy.

use super::{
    gateway::{STATUS_PATH, build_post_request},
    messages::{EtcdRangeRequest, EtcdResponseHeader, EtcdRpcRequest},
    replies::{EtcdMemberStatus, format_error},
};
use crate::{
    model::{
        address::Endpoint,
        request::{HttpMethod, HttpRequest, STATUS_OK},
    },
    transport::{
        LoginConfig,
        grpc::{GrpcChannel, GrpcResponse, GrpcStatus, MessagePart},
        http::HttpClient,
    },
    util::text::truncate_line,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use prost::Message;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::{marker::PhantomData, time::Duration};
use tokio::sync::OnceCell;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
const GRPC_PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_JSON_BYTES: usize = 64 << 20;

async fn await_response<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let result = tokio::time::timeout(RESPONSE_TIMEOUT, future).await;
    result.map_err(|_| anyhow!("no response within {} s", RESPONSE_TIMEOUT.as_secs()))?
}

pub struct EtcdClient {
    endpoint: Endpoint,
    http_client: HttpClient,
    channel: GrpcChannel,
    has_grpc_support: OnceCell<bool>,
}

impl EtcdClient {
    pub fn new(endpoint: &Endpoint, login: &LoginConfig) -> Self {
        Self {
            endpoint: endpoint.clone(),
            http_client: HttpClient::new(login.clone()),
            channel: GrpcChannel::new(endpoint, login),
            has_grpc_support: OnceCell::new(),
        }
    }

    pub async fn is_grpc_supported(&self) -> bool {
        let probe_grpc = async || {
            let request = EtcdRangeRequest::from_key(vec![0]).into_count_request();
            let response = self.channel.send_request(EtcdRangeRequest::GRPC_METHOD, &request);
            match tokio::time::timeout(GRPC_PROBE_TIMEOUT, response).await {
                Ok(Ok(_)) => true,
                Ok(Err(error)) => GrpcStatus::has_code(&error, GrpcStatus::PERMISSION_DENIED),
                Err(_) => false,
            }
        };
        *self.has_grpc_support.get_or_init(probe_grpc).await
    }

    async fn open_gateway_response(&self, request: HttpRequest) -> Result<EtcdGatewayResponse> {
        let response = self.http_client.open_response(request).await.map_err(|failure| anyhow!("{failure}"))?;
        let status = response.status().as_u16();
        let mut response = EtcdGatewayResponse { response, buffer: Vec::new() };
        if status == STATUS_OK {
            return Ok(response);
        }
        let body = response.read_json_document(false).await?.unwrap_or_default();
        match serde_json::from_slice::<EtcdGatewayError>(&body) {
            Ok(error) => bail!(GrpcStatus { code: error.code, message: truncate_line(&error.message, 160) }),
            Err(_) => bail!(format_error(status, &String::from_utf8_lossy(&body))),
        }
    }

    pub async fn open_stream<R: EtcdRpcRequest>(&self, request: &R) -> Result<EtcdResponseStream<R>> {
        let body = await_response(async {
            if self.is_grpc_supported().await {
                return Ok(EtcdResponseBody::Grpc(self.channel.send_request(R::GRPC_METHOD, request).await?));
            }
            let body = Some(serde_json::to_string(request)?);
            let request = HttpRequest::new(&self.endpoint, HttpMethod::Post, R::GATEWAY_PATH, body);
            Ok(EtcdResponseBody::Gateway(self.open_gateway_response(request).await?))
        });
        Ok(EtcdResponseStream { body: body.await?, request_type: PhantomData })
    }

    /// Sends `request` and buffers the whole response. Use `open_stream` for a large response.
    pub async fn send_request<R: EtcdRpcRequest>(&self, request: &R) -> Result<R::Response> {
        let body = self.open_stream(request).await?.body;
        await_response(async {
            match body {
                EtcdResponseBody::Gateway(response) => response.parse_body().await,
                EtcdResponseBody::Grpc(mut response) => {
                    let mut message: Option<R::Response> = None;
                    while let Some(part) = response.read_part().await? {
                        message.get_or_insert_default().merge(part.content)?;
                    }
                    message.context("the gRPC response has no message")
                }
            }
        })
        .await
    }

    async fn send_gateway_request<T: DeserializeOwned>(&self, request: HttpRequest) -> Result<T> {
        await_response(async { self.open_gateway_response(request).await?.parse_body().await }).await
    }

    /// Posts `body` to the JSON gateway. Used for infrequent requests that have no protobuf declaration here.
    pub async fn post_json<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        self.send_gateway_request(build_post_request(&self.endpoint, path, &body)).await
    }

    pub async fn post_json_anonymously<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        self.send_gateway_request(HttpRequest { is_anonymous: true, ..build_post_request(&self.endpoint, path, &body) })
            .await
    }

    pub async fn read_status(&self) -> Result<EtcdMemberStatus> {
        self.post_json(STATUS_PATH, json!({})).await
    }

    /// Returns the response header for `request`, which has the member's current revision.
    pub async fn read_header(&self, request: EtcdRangeRequest) -> Result<EtcdResponseHeader> {
        // Request a single key, because counting the range would scan the server's index.
        let request = EtcdRangeRequest { range_end: Default::default(), ..request.into_count_request() };
        self.send_request(&request).await?.header.context("the range response has no header")
    }
}

#[derive(Deserialize)]
struct EtcdGatewayError {
    code: u32,
    message: String,
}

struct EtcdGatewayResponse {
    response: reqwest::Response,
    buffer: Vec<u8>,
}

impl EtcdGatewayResponse {
    /// Returns the next line if `is_line_delimited`, else the whole body; `None` at the end.
    async fn read_json_document(&mut self, is_line_delimited: bool) -> Result<Option<Vec<u8>>> {
        let mut searched_length = 0;
        loop {
            if is_line_delimited
                && let Some(offset) = self.buffer[searched_length..].iter().position(|&byte| byte == b'\n')
            {
                return Ok(Some(self.buffer.drain(..=searched_length + offset).collect()));
            }
            searched_length = self.buffer.len();
            ensure!(
                searched_length < MAX_JSON_BYTES,
                GrpcStatus {
                    code: GrpcStatus::RESOURCE_EXHAUSTED,
                    message: format!("the response exceeds {MAX_JSON_BYTES} bytes"),
                }
            );
            match self.response.chunk().await.context("the response is truncated")? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None => return Ok(Some(std::mem::take(&mut self.buffer)).filter(|body| !body.is_empty())),
            }
        }
    }

    async fn parse_body<T: DeserializeOwned>(mut self) -> Result<T> {
        Ok(serde_json::from_slice(&self.read_json_document(false).await?.unwrap_or_default())?)
    }
}

enum EtcdResponseBody {
    Grpc(GrpcResponse),
    Gateway(EtcdGatewayResponse),
}

pub struct EtcdResponseStream<R> {
    body: EtcdResponseBody,
    request_type: PhantomData<fn(R)>,
}

impl<R: EtcdRpcRequest> EtcdResponseStream<R> {
    pub async fn read_part(&mut self) -> Result<Option<MessagePart<R::Response>>> {
        await_response(async {
            Ok(match &mut self.body {
                EtcdResponseBody::Grpc(response) => match response.read_part().await? {
                    Some(MessagePart { content, is_last }) => {
                        Some(MessagePart { content: R::Response::decode(content)?, is_last })
                    }
                    None => None,
                },
                EtcdResponseBody::Gateway(response) => match response
                    .read_json_document(R::HAS_STREAMING_RESPONSE)
                    .await?
                {
                    Some(document) => Some(MessagePart { content: Self::parse_document(&document)?, is_last: true }),
                    None => None,
                },
            })
        })
        .await
    }

    fn parse_document(document: &[u8]) -> Result<R::Response> {
        #[derive(Deserialize)]
        struct EtcdStreamItem<T> {
            result: Option<T>,
            #[serde(default)]
            error: Value,
        }
        if !R::HAS_STREAMING_RESPONSE {
            return Ok(serde_json::from_slice(document)?);
        }
        let EtcdStreamItem { result, error } = serde_json::from_slice(document)?;
        result.with_context(|| format_error(STATUS_OK, &error.to_string()))
    }
}
