//! Opens TCP, SOCKS5 and TLS connections, and classifies each failure by `FailureStage`.

use super::{LoginConfig, tls};
use crate::model::{
    address::Address,
    connection_options::ConnectionOptions,
    request::{FailureStage, TransportFailure},
};
use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::{Arc, OnceLock},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
};
use tokio_rustls::{TlsConnector, rustls::ClientConfig};
use tokio_socks::tcp::Socks5Stream;

impl TransportFailure {
    pub(super) fn from_dns_failure() -> Self {
        Self::new(FailureStage::Dns, "the name does not resolve")
    }

    /// Returns `None` if `error` does not indicate whether the port is reachable.
    pub(super) fn from_connect_error(error: &io::Error) -> Option<Self> {
        use rustix::io::Errno;
        Some(match error.kind() {
            ErrorKind::ConnectionRefused => Self::new(FailureStage::Refused, "connection refused"),
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                Self::new(FailureStage::Unreachable, "no route to the host")
            }
            _ if matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE)) => {
                Self::new(FailureStage::Local, "too many open files; raise `ulimit -n`")
            }
            _ => return None,
        })
    }
}

pub async fn resolve_address(address: &Address) -> Result<Vec<SocketAddr>, TransportFailure> {
    let lookup_result = lookup_host(address.to_string()).await;
    Ok(lookup_result
        .map_err(|error| {
            TransportFailure::from_connect_error(&error).unwrap_or_else(TransportFailure::from_dns_failure)
        })?
        .collect())
}

async fn connect_without_proxy(address: &Address) -> Result<TcpStream, TransportFailure> {
    TcpStream::connect(resolve_address(address).await?.as_slice()).await.map_err(|error| {
        TransportFailure::from_connect_error(&error)
            .unwrap_or(TransportFailure::new(FailureStage::Unreachable, error.to_string()))
    })
}

pub async fn connect_tcp(address: &Address, options: &ConnectionOptions) -> Result<TcpStream, TransportFailure> {
    use tokio_socks::Error::*;
    let Some(proxy) = options.proxy.as_ref().map(|proxy| &proxy.0) else { return connect_without_proxy(address).await };
    let create_proxy_failure = |reason: String| {
        TransportFailure::new(
            FailureStage::Local,
            format!("the proxy at {proxy} cannot be used ({reason}); is `ssh -D` running?"),
        )
    };
    let socket = connect_without_proxy(proxy).await.map_err(|failure| create_proxy_failure(failure.detail))?;
    match Socks5Stream::connect_with_socket(socket, (address.format_host(), address.port)).await {
        Ok(stream) => Ok(stream.into_inner()),
        Err(ConnectionRefused) => Err(TransportFailure::new(FailureStage::Refused, "connection refused")),
        // OpenSSH closes the connection without a SOCKS error code.
        Err(Io(_)) => Err(TransportFailure::new(
            FailureStage::Refused,
            "the proxy could not connect: the port is closed, or the host unknown there",
        )),
        Err(error @ (InvalidResponseVersion | NoAcceptableAuthMethods | UnknownAuthMethod)) => {
            Err(create_proxy_failure(error.to_string()))
        }
        Err(error) => Err(TransportFailure::new(FailureStage::Unreachable, format!("proxy error: {error}"))),
    }
}

pub trait AsyncStream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> AsyncStream for T {}

/// Opens connections with the settings in `login`.
pub struct Connector {
    pub login: LoginConfig,
    // Initialized on first use, because loading the system's certificates takes longer than a diagnosis.
    tls_config: OnceLock<Result<Arc<ClientConfig>, TransportFailure>>,
}

impl Connector {
    pub fn new(login: LoginConfig) -> Self {
        Self { login, tls_config: OnceLock::new() }
    }

    pub(super) fn get_tls_config(&self) -> Result<Arc<ClientConfig>, TransportFailure> {
        let build_config = || {
            tls::build_client_config(&self.login.connection_options)
                .map(Arc::new)
                .map_err(|error| TransportFailure::new(FailureStage::Tls, format!("{error:#}")))
        };
        self.tls_config.get_or_init(build_config).clone()
    }

    pub async fn start_tls(
        &self,
        address: &Address,
        stream: TcpStream,
    ) -> Result<Box<dyn AsyncStream>, TransportFailure> {
        let to_failure = |error: String| {
            tls::classify_error(&error).unwrap_or(TransportFailure::new(
                FailureStage::Tls,
                format!("the handshake failed ({error}); check that this port has TLS"),
            ))
        };
        let server_name = address.format_host().try_into().map_err(|_| TransportFailure::from_dns_failure())?;
        let stream = TlsConnector::from(self.get_tls_config()?).connect(server_name, stream).await;
        Ok(Box::new(stream.map_err(|error| to_failure(error.to_string()))?))
    }

    pub async fn open_stream(&self, address: &Address) -> Result<Box<dyn AsyncStream>, TransportFailure> {
        let stream = connect_tcp(address, &self.login.connection_options).await?;
        // Nagle's algorithm would delay the last segment of a pipelined batch.
        let _ = stream.set_nodelay(true);
        if self.login.uses_tls() { self.start_tls(address, stream).await } else { Ok(Box::new(stream)) }
    }
}
