//! Sends HTTP requests, and classifies each failure by `FailureStage`.

use super::{AuthToken, Connector, MAX_RESPONSE_BYTES, login::send_with_token, socket, tls};
use crate::{
    model::request::{FailureStage, HttpMethod, HttpRequest, RequestOutcome, TransportFailure},
    util::redact,
};
use itertools::Itertools;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use secrecy::ExposeSecret;
use std::{error::Error, io, sync::OnceLock};
use tokio::sync::Semaphore;

/// At most `MAX_LARGE_RESPONSES` concurrent responses may exceed this size, which bounds memory for any node count.
const LARGE_RESPONSE_BYTES: usize = 1 << 20;
const MAX_LARGE_RESPONSES: usize = 3;

pub struct HttpClient {
    pub(super) connector: Connector,
    plaintext_client: OnceLock<Result<reqwest::Client, TransportFailure>>,
    tls_client: OnceLock<Result<reqwest::Client, TransportFailure>>,
    large_response_permits: Semaphore,
    headers: &'static [(&'static str, &'static str)],
}

impl HttpClient {
    pub fn new(login: super::LoginConfig) -> Self {
        Self {
            connector: Connector::new(login),
            plaintext_client: OnceLock::new(),
            tls_client: OnceLock::new(),
            large_response_permits: Semaphore::new(MAX_LARGE_RESPONSES),
            headers: &[],
        }
    }

    /// Adds `headers`, as pairs of name and value, to every request.
    pub fn with_headers(self, headers: &'static [(&'static str, &'static str)]) -> Self {
        Self { headers, ..self }
    }

    pub(super) async fn send_request(&self, request: HttpRequest) -> RequestOutcome {
        self.fetch_raw_response(request).await.map_or_else(RequestOutcome::Failed, |(status, bytes)| {
            let text = String::from_utf8_lossy(&bytes);
            let body =
                if status < 300 { redact::mask_secrets(&text).into() } else { redact::mask_free_text(&text).into() };
            RequestOutcome::Response { status, body }
        })
    }

    /// Returns the status and the unredacted body. For user records, which are not stored as evidence.
    pub async fn fetch_raw_response(&self, request: HttpRequest) -> Result<(u16, Vec<u8>), TransportFailure> {
        let (mut response, mut bytes, mut permit) = (self.open_response(request).await?, Vec::new(), None);
        while let Some(chunk) = response.chunk().await.map_err(|error| classify_error(&error))? {
            match bytes.len() + chunk.len() {
                MAX_RESPONSE_BYTES.. => return Err(TransportFailure::from_size_limit(MAX_RESPONSE_BYTES)),
                LARGE_RESPONSE_BYTES.. if permit.is_none() => {
                    permit = Some(self.large_response_permits.acquire().await)
                }
                _ => {}
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok((response.status().as_u16(), bytes))
    }

    /// Returns when the response headers have arrived.
    pub async fn open_response(&self, request: HttpRequest) -> Result<reqwest::Response, TransportFailure> {
        let login = &self.connector.login;
        let Some(provider) = login.token_provider.as_ref().filter(|_| !request.is_anonymous) else {
            return self.open_response_with_token(request, login.token.clone()).await;
        };
        let is_token_stale = |result: &Result<reqwest::Response, TransportFailure>| match result {
            Ok(response) => response.status() == reqwest::StatusCode::UNAUTHORIZED,
            // The node has stopped, and may restart with other data.
            Err(failure) => failure.stage == FailureStage::Refused,
        };
        let send_request = |token| self.open_response_with_token(request.clone(), token);
        Box::pin(send_with_token(provider, &request.endpoint, send_request, is_token_stale)).await
    }

    async fn open_response_with_token(
        &self,
        request: HttpRequest,
        token: Option<AuthToken>,
    ) -> Result<reqwest::Response, TransportFailure> {
        let login = &self.connector.login;
        let url = request.format_url(login.uses_tls());
        let client = match url.starts_with("https") {
            true => self.tls_client.get_or_init(|| {
                self.build_client(
                    create_client_builder().tls_backend_preconfigured((*self.connector.get_tls_config()?).clone()),
                )
            }),
            false => {
                self.plaintext_client.get_or_init(|| self.build_client(create_client_builder().tls_certs_only([])))
            }
        };
        let method = match request.method {
            HttpMethod::Get => reqwest::Method::GET,
            HttpMethod::Put => reqwest::Method::PUT,
            HttpMethod::Post => reqwest::Method::POST,
            HttpMethod::Delete => reqwest::Method::DELETE,
        };
        let mut builder = client.as_ref().map_err(Clone::clone)?.request(method, url);
        for &(name, value) in self.headers {
            builder = builder.header(name, value);
        }
        match (token, &login.credentials) {
            _ if request.is_anonymous => {}
            (Some(token), _) => {
                let header = HeaderValue::from_str(token.0.expose_secret());
                builder = builder.header(
                    AUTHORIZATION,
                    header
                        .map_err(|_| TransportFailure::new(FailureStage::Local, "the token is not one line of text"))?,
                );
            }
            (_, Some(credentials)) => builder = builder.basic_auth(&credentials.user, credentials.expose_password()),
            _ => {}
        }
        if let Some(body) = request.body {
            builder = builder.header("content-type", "application/json").body(body);
        }
        match builder.send().await {
            Ok(response) => Ok(response),
            // `reqwest` does not distinguish a proxy failure from a node failure, so connect again to classify it.
            Err(error) if login.connection_options.proxy.is_some() => {
                Err(socket::connect_tcp(&request.endpoint.address, &login.connection_options)
                    .await
                    .err()
                    .unwrap_or_else(|| classify_error(&error)))
            }
            Err(error) => Err(classify_error(&error)),
        }
    }

    fn build_client(&self, mut builder: reqwest::ClientBuilder) -> Result<reqwest::Client, TransportFailure> {
        let to_failure =
            |error: reqwest::Error| TransportFailure::new(FailureStage::Local, list_causes(&error).join(": "));
        if let Some(proxy) = &self.connector.login.connection_options.proxy {
            builder = builder.proxy(reqwest::Proxy::all(format!("socks5h://{}", proxy.0)).map_err(to_failure)?);
        }
        builder.build().map_err(to_failure)
    }
}

/// Ignores proxy environment variables: an HTTP proxy would replace refusals and timeouts with its error page.
fn create_client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("quorate/", env!("CARGO_PKG_VERSION")))
}

fn list_causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn classify_error(error: &reqwest::Error) -> TransportFailure {
    let cause = list_causes(error).last().unwrap_or(error);
    let failure = cause.downcast_ref::<io::Error>().and_then(TransportFailure::from_connect_error);
    let is_tls = error.url().is_some_and(|url| url.scheme() == "https");
    match failure.or_else(|| tls::classify_error(&cause.to_string())) {
        Some(failure) => failure,
        _ if error.is_dns() => TransportFailure::from_dns_failure(),
        _ if error.is_connect() && is_tls => TransportFailure::new(
            FailureStage::Tls,
            format!("the handshake failed ({cause}); check that this port has TLS"),
        ),
        _ if error.is_connect() => TransportFailure::new(FailureStage::Unreachable, cause.to_string()),
        _ if error.is_body() || error.is_decode() => {
            TransportFailure::new(FailureStage::Response, "the response is truncated")
        }
        _ if is_tls => TransportFailure::new(
            FailureStage::Tls,
            format!("disconnected after the handshake ({cause}); the node may require a client certificate: --cert"),
        ),
        _ => TransportFailure::new(
            FailureStage::Response,
            format!("no HTTP response ({cause}); check the port, and whether it requires TLS: https:// or --ca"),
        ),
    }
}
