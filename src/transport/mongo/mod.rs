//! MongoDB commands, each over a direct connection to one member.

mod user_data;

pub use user_data::{is_safe_log_line, strip_user_data};

use super::{Connector, LoginConfig, socket, tls};
use crate::{
    model::{
        address::Address,
        connection_options::ConnectionOptions,
        request::{FailureStage, MongoRequest, RequestOutcome, STATUS_OK, STATUS_REJECTED, TransportFailure},
    },
    util::redact,
};
use bson::Document;
use mongodb::{
    Client,
    error::{Error, ErrorKind},
    event::{EventHandler, sdam::SdamEvent},
    options::{
        AuthMechanism, ClientOptions, Credential, ReadPreference, SelectionCriteria, ServerAddress, Socks5Proxy, Tls,
        TlsOptions,
    },
};
use serde_json::{Value, json};
use std::{
    collections::HashMap,
    io::Write,
    path::PathBuf,
    sync::{Mutex, PoisonError},
};
use tokio::sync::broadcast;

const AUTHENTICATION_FAILED: i32 = 18;
/// Authentication requires a key derivation, so the requests to a member share a small connection pool.
const MAX_POOL_SIZE: u32 = 3;

/// A driver client for one member, and a channel of its heartbeat failures.
#[derive(Clone)]
struct MemberClient {
    client: Client,
    failure_sender: broadcast::Sender<Error>,
}

#[derive(Default)]
pub(super) struct ClientPool(Mutex<HashMap<(Address, bool), MemberClient>>);

/// Returns the `nearest` read preference. A secondary rejects reads with the default, `primary`.
pub fn build_selection_criteria() -> SelectionCriteria {
    ReadPreference::Nearest { options: None }.into()
}

/// Joins the certificate and the key, which the driver requires in one file, in a memfd that never reaches a disk.
fn combine_cert_and_key(connection_options: &ConnectionOptions) -> std::io::Result<Option<PathBuf>> {
    use rustix::{
        fd::IntoRawFd,
        fs::{MemfdFlags, memfd_create},
    };
    static COMBINED_PATH: Mutex<Option<PathBuf>> = Mutex::new(None);
    let (Some(cert_path), Some(key_path)) = (&connection_options.cert_path, &connection_options.key_path) else {
        return Ok(connection_options.cert_path.clone());
    };
    let mut combined_path = COMBINED_PATH.lock().unwrap_or_else(PoisonError::into_inner);
    if combined_path.is_none() {
        let mut file = std::fs::File::from(memfd_create("key", MemfdFlags::CLOEXEC)?);
        file.write_all(&[std::fs::read(cert_path)?, std::fs::read(key_path)?].join(&b'\n'))?;
        *combined_path = Some(format!("/proc/self/fd/{}", file.into_raw_fd()).into());
    }
    Ok(combined_path.clone())
}

pub fn build_client_options(address: &Address, login: &LoginConfig) -> Result<ClientOptions, Error> {
    let get_option = |name: &str| login.options.get(name).cloned();
    let mut options = ClientOptions::builder().hosts([ServerAddress::parse(address.to_string())?]).build();
    options.direct_connection = Some(true);
    options.app_name = Some("quorate".into());
    (options.retry_reads, options.retry_writes) = (Some(false), Some(false));
    options.selection_criteria = Some(build_selection_criteria());
    let connection_options = &login.connection_options;
    if login.uses_tls() {
        let mut tls = TlsOptions::default();
        // By default the driver trusts its bundled CA list, not the system's.
        tls.ca_file_path = connection_options.ca_path.clone().or_else(|| openssl_probe::probe().cert_file);
        tls.cert_key_file_path = combine_cert_and_key(connection_options)?;
        tls.allow_invalid_certificates = Some(connection_options.is_insecure);
        options.tls = Some(Tls::Enabled(tls));
    }
    options.socks5_proxy = connection_options
        .proxy
        .as_ref()
        .map(|proxy| Socks5Proxy::builder().host(proxy.0.format_host()).port(proxy.0.port).build());
    let mechanism = get_option("authMechanism").map(|name| name.parse::<AuthMechanism>()).transpose()?;
    if login.credentials.is_some() || mechanism.is_some() {
        let mut credential = Credential::default();
        credential.username = login.credentials.as_ref().map(|credentials| credentials.user.clone());
        credential.password =
            login.credentials.as_ref().and_then(|credentials| credentials.expose_password().map(Into::into));
        (credential.source, credential.mechanism) = (get_option("authSource"), mechanism);
        options.credential = Some(credential);
    }
    Ok(options)
}

impl MemberClient {
    fn create_client(address: &Address, login: &LoginConfig, is_anonymous: bool) -> Result<Self, Error> {
        let (mut options, failure_sender) = (build_client_options(address, login)?, broadcast::Sender::new(1));
        options.credential.take_if(|_| is_anonymous);
        options.max_pool_size = Some(MAX_POOL_SIZE);
        let sender = failure_sender.clone();
        options.sdam_event_handler = Some(EventHandler::callback(move |event| {
            if let SdamEvent::ServerHeartbeatFailed(event) = event {
                let _ = sender.send(event.failure);
            }
        }));
        Ok(Self { client: Client::with_options(options)?, failure_sender })
    }

    /// Fails on the first heartbeat failure. The driver alone would keep waiting even after a refused connection.
    async fn run_command(&self, database: &str, command: Document) -> Result<Document, Error> {
        let (mut failure_receiver, database) = (self.failure_sender.subscribe(), self.client.database(database));
        tokio::select! {
            biased;
            response = database.run_command(command).selection_criteria(build_selection_criteria()) => response,
            Ok(failure) = failure_receiver.recv() => Err(failure),
        }
    }
}

impl ClientPool {
    fn with_clients<T>(&self, callback: impl FnOnce(&mut HashMap<(Address, bool), MemberClient>) -> T) -> T {
        callback(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Drops the clients for `address`. After a failure their connections may be stale, and a new client fails sooner.
    pub fn evict_client(&self, address: &Address) {
        self.with_clients(|clients| clients.retain(|(client_address, _), _| client_address != address));
    }

    pub async fn send_request(&self, request: &MongoRequest, Connector { login, .. }: &Connector) -> RequestOutcome {
        let client_key = (request.address.clone(), request.is_anonymous || !login.has_authentication());
        let outcome = self.execute_request(request, login, &client_key).await;
        if matches!(outcome, RequestOutcome::Failed(_)) {
            self.evict_client(&request.address);
        }
        outcome
    }

    async fn execute_request(
        &self,
        request: &MongoRequest,
        login: &LoginConfig,
        client_key: &(Address, bool),
    ) -> RequestOutcome {
        let command = serde_json::from_str::<serde_json::Map<String, Value>>(&request.command).ok();
        let Some(command) = command.and_then(|command| Document::try_from(command).ok()) else {
            return RequestOutcome::new_failure(FailureStage::Response, "the command is not extended JSON");
        };
        if self.with_clients(|clients| !clients.contains_key(client_key))
            && let Err(failure) = socket::connect_tcp(&request.address, &login.connection_options).await
        {
            return RequestOutcome::Failed(failure);
        }
        let client = self.with_clients(|clients| match clients.get(client_key) {
            Some(client) => Ok(client.clone()),
            None => MemberClient::create_client(&request.address, login, client_key.1)
                .inspect(|client| drop(clients.insert(client_key.clone(), client.clone()))),
        });
        let response = match client {
            Ok(client) => client.run_command(&request.database, command).await,
            Err(error) => Err(error),
        };
        let (status, body) = match response.map_err(|error| *error.kind) {
            Ok(response) => (STATUS_OK, strip_user_data(response)),
            Err(ErrorKind::Command(error)) => (
                STATUS_REJECTED,
                json!({ "ok": 0, "code": error.code, "codeName": error.code_name, "errmsg": error.message }),
            ),
            Err(ErrorKind::Authentication { message, .. }) => {
                (STATUS_REJECTED, json!({ "ok": 0, "code": AUTHENTICATION_FAILED, "errmsg": message }))
            }
            Err(error_kind) => return RequestOutcome::Failed(classify_error(&error_kind, request, login).await),
        };
        RequestOutcome::Response { status, body: redact::mask_secrets(&body.to_string()).into() }
    }
}

async fn classify_error(error: &ErrorKind, request: &MongoRequest, login: &LoginConfig) -> TransportFailure {
    if let Err(failure) = socket::connect_tcp(&request.address, &login.connection_options).await {
        return failure;
    }
    if let Some(failure) = tls::classify_error(&error.to_string()) {
        return failure;
    }
    let detail = crate::util::text::truncate_line(&redact::mask_secrets(&error.to_string()), 200);
    match error {
        // These commands are sent only after a successful `hello`, so the port and TLS settings are correct.
        ErrorKind::Io(_) if !request.is_anonymous && request.command.contains("replSet") => TransportFailure::new(
            FailureStage::Response,
            "the connection closed, as it does when a member changes state; the command may have worked",
        ),
        ErrorKind::Io(_) | ErrorKind::InvalidTlsConfig { .. } if login.uses_tls() => TransportFailure::new(
            FailureStage::Tls,
            format!("the node disconnected ({detail}); it may require a client certificate (--cert), or have no TLS"),
        ),
        ErrorKind::Io(_) | ErrorKind::InvalidResponse { .. } => TransportFailure::new(
            FailureStage::Response,
            format!("no MongoDB response ({detail}); check the port; if it requires TLS: ?tls=true or --ca"),
        ),
        _ => TransportFailure::new(FailureStage::Response, detail),
    }
}
