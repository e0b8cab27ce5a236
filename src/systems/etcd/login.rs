//! Exchanges the password for a token at each member.
//!
//! A default ("simple") token is a Raft entry: it is valid only on the members that have applied it, a member that is
//! behind its index blocks the request, and it expires when idle. So each side of a split needs its own.

use super::{
    gateway::{ALL_KEYS, RANGE_PATH, build_post_request},
    replies::format_error,
};
use crate::{
    model::{
        address::{Address, Endpoint},
        request::STATUS_OK,
    },
    transport::{AuthToken, Credentials, LoginConfig, ParsedTargets, TokenProvider, http::HttpClient},
    util::redact,
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};
use tokio::time::timeout;

/// Makes a member without a leader reject a request at once. By default, it waits for a leader.
const REQUIRE_LEADER_HEADERS: &[(&str, &str)] = &[("grpc-metadata-hasleader", "true")];
const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
const STARTUP_TIMEOUT: Duration = Duration::from_secs(2);
/// Below etcd's default lifetime of 5 minutes, because a streaming response cannot be retried with a new token.
const TOKEN_REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const LOGIN_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Longer, because each attempt for a learner logs in at every other member.
const LEARNER_RETRY_INTERVAL: Duration = Duration::from_secs(10);
const STATUS_FORBIDDEN: u16 = 403;

/// Replaces the credentials with a token provider. Fails only if the first member to decide rejects the password.
pub async fn authenticate_user(mut targets: ParsedTargets) -> anyhow::Result<ParsedTargets> {
    let Some(credentials) = targets.login.credentials.take() else { return Ok(targets) };
    let cache = Arc::new(EtcdTokenCache {
        client: HttpClient::new(targets.login.clone()).with_headers(REQUIRE_LEADER_HEADERS),
        login: targets.login.clone(),
        credentials,
        sessions: Mutex::default(),
        rejection_message: OnceLock::new(),
    });
    let wait_for_first_login = async {
        let mut logins: FuturesUnordered<_> =
            targets.endpoints.iter().map(|endpoint| cache.clone().get_token(endpoint)).collect();
        while let Some(None) = logins.next().await {
            if let Some(message) = cache.rejection_message.get() {
                anyhow::bail!("authentication: {message}");
            }
        }
        Ok(())
    };
    timeout(STARTUP_TIMEOUT, wait_for_first_login).await.unwrap_or(Ok(()))?;
    targets.login.token_provider = Some(cache);
    Ok(targets)
}

enum EtcdLoginError {
    NoLeader,
    Learner,
    Other,
}

#[derive(Clone)]
struct EtcdSession {
    endpoint: Endpoint,
    /// Kept after a failed login, because it stays valid on a member that has lost its leader.
    token: Option<AuthToken>,
    next_login_at: Instant,
    /// Held during a login, so that concurrent requests share it.
    login_lock: Arc<tokio::sync::Mutex<()>>,
}

struct EtcdTokenCache {
    client: HttpClient,
    /// The connection options, without `credentials`.
    login: LoginConfig,
    credentials: Credentials,
    sessions: Mutex<HashMap<Address, EtcdSession>>,
    /// The first response that rejected the password.
    rejection_message: OnceLock<String>,
}

impl std::fmt::Debug for EtcdTokenCache {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("EtcdTokenCache").finish_non_exhaustive()
    }
}

impl EtcdTokenCache {
    fn lock_sessions(&self) -> MutexGuard<'_, HashMap<Address, EtcdSession>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get_session(&self, endpoint: &Endpoint) -> EtcdSession {
        let create_session = || EtcdSession {
            endpoint: endpoint.clone(),
            token: None,
            next_login_at: Instant::now(),
            login_lock: Arc::default(),
        };
        self.lock_sessions().entry(endpoint.address.clone()).or_insert_with(create_session).clone()
    }

    fn list_other_sessions(&self, endpoint: &Endpoint) -> Vec<EtcdSession> {
        self.lock_sessions().values().filter(|session| session.endpoint.address != endpoint.address).cloned().collect()
    }

    async fn request_token(&self, endpoint: &Endpoint) -> Result<AuthToken, EtcdLoginError> {
        let body = json!({ "name": self.credentials.user, "password": self.credentials.expose_password() });
        let response = self.client.fetch_raw_response(build_post_request(endpoint, "/v3/auth/authenticate", &body));
        let Ok(Ok((status, body_bytes))) = timeout(LOGIN_TIMEOUT, response).await else {
            return Err(EtcdLoginError::Other);
        };
        let body_text = String::from_utf8_lossy(&body_bytes);
        match serde_json::from_str::<Value>(&body_text).unwrap_or_default()["token"].as_str() {
            Some(token) if status == STATUS_OK => {
                redact::register_secret(token);
                Ok(AuthToken(token.into()))
            }
            _ if body_text.contains("no leader") => Err(EtcdLoginError::NoLeader),
            _ if body_text.contains("learner") => Err(EtcdLoginError::Learner),
            _ => {
                if body_text.contains("authentication failed") {
                    self.rejection_message.get_or_init(|| format_error(status, &body_text));
                }
                Err(EtcdLoginError::Other)
            }
        }
    }

    /// A learner issues no tokens, so this returns a new token of another member that `learner` accepts.
    async fn request_learner_token(&self, learner: &Endpoint) -> Option<AuthToken> {
        let request_accepted_token = |issuer: EtcdSession| async move {
            let token = self.request_token(&issuer.endpoint).await.ok()?;
            let login = LoginConfig { token: Some(token.clone()), ..self.login.clone() };
            let body = json!({ "key": ALL_KEYS, "count_only": true, "serializable": true });
            let client = HttpClient::new(login).with_headers(REQUIRE_LEADER_HEADERS);
            let (status, _) = client.fetch_raw_response(build_post_request(learner, RANGE_PATH, &body)).await.ok()?;
            matches!(status, STATUS_OK | STATUS_FORBIDDEN).then_some(token)
        };
        let attempts: FuturesUnordered<_> =
            self.list_other_sessions(learner).into_iter().map(request_accepted_token).collect();
        timeout(LOGIN_TIMEOUT, attempts.filter_map(std::future::ready).next()).await.ok()?
    }

    /// Returns the newest JWT of another member. It is signed, so a member without a leader can verify it.
    fn find_signed_token(&self, endpoint: &Endpoint) -> Option<AuthToken> {
        let is_signed = |token: &AuthToken| token.0.expose_secret().matches('.').count() == 2;
        let sessions = self.list_other_sessions(endpoint).into_iter();
        sessions
            .filter(|session| session.token.as_ref().is_some_and(is_signed))
            .max_by_key(|session| session.next_login_at)?
            .token
    }

    async fn refresh_session(&self, session: EtcdSession) -> Option<AuthToken> {
        let endpoint = &session.endpoint;
        let (new_token, interval) = match self.request_token(endpoint).await {
            Ok(token) => (Some(token), TOKEN_REFRESH_INTERVAL),
            Err(EtcdLoginError::Learner) => match self.request_learner_token(endpoint).await {
                Some(token) => (Some(token), TOKEN_REFRESH_INTERVAL),
                None => (None, LEARNER_RETRY_INTERVAL),
            },
            Err(EtcdLoginError::NoLeader) => (self.find_signed_token(endpoint), LOGIN_RETRY_INTERVAL),
            Err(EtcdLoginError::Other) => (None, LOGIN_RETRY_INTERVAL),
        };
        let (address, token) = (endpoint.address.clone(), new_token.or(session.token));
        let session = EtcdSession { token: token.clone(), next_login_at: Instant::now() + interval, ..session };
        self.lock_sessions().insert(address, session);
        token
    }
}

#[async_trait::async_trait]
impl TokenProvider for EtcdTokenCache {
    async fn get_token(self: Arc<Self>, endpoint: &Endpoint) -> Option<AuthToken> {
        let login_guard = self.get_session(endpoint).login_lock.lock_owned().await;
        let session = self.get_session(endpoint);
        if Instant::now() < session.next_login_at {
            return session.token;
        }
        // A separate task completes the login even if the request that needed it times out.
        let login_task = tokio::spawn(async move {
            let _login_guard = login_guard;
            self.refresh_session(session).await
        });
        login_task.await.ok()?
    }

    fn expire_token(&self, endpoint: &Endpoint, token: &AuthToken) {
        if let Some(session) = self.lock_sessions().get_mut(&endpoint.address)
            && session.token.as_ref() == Some(token)
        {
            session.next_login_at = Instant::now();
        }
    }
}
