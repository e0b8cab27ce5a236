//! The credentials and connection options for a node.

use crate::model::{address::Endpoint, connection_options::ConnectionOptions, request::SystemOptions};
use secrecy::{ExposeSecret, SecretString};
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct LoginConfig {
    pub credentials: Option<Credentials>,
    /// The complete value of the `Authorization` header, used instead of `credentials`.
    pub token: Option<AuthToken>,
    /// The source of a token for each node, used instead of `token`.
    pub token_provider: Option<Arc<dyn TokenProvider>>,
    pub options: SystemOptions,
    pub connection_options: ConnectionOptions,
}

impl LoginConfig {
    pub(super) fn has_authentication(&self) -> bool {
        self.credentials.is_some() || self.options.contains_key("authMechanism")
    }

    /// Whether the options enable TLS, for URL schemes that do not specify it.
    pub fn uses_tls(&self) -> bool {
        self.connection_options.uses_tls(&self.options)
    }
}

#[derive(Clone, Debug)]
pub struct Credentials {
    pub user: String,
    pub password: Option<SecretString>,
}

impl Credentials {
    pub fn expose_password(&self) -> Option<&str> {
        self.password.as_ref().map(ExposeSecret::expose_secret)
    }
}

#[derive(Clone, Debug)]
pub struct AuthToken(pub SecretString);

impl PartialEq for AuthToken {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose_secret() == other.0.expose_secret()
    }
}

/// Issues tokens that expire, or that only some nodes accept.
#[async_trait::async_trait]
pub trait TokenProvider: std::fmt::Debug + Send + Sync {
    /// Returns the cached token for `endpoint`, or logs in. `None` if no login has succeeded.
    async fn get_token(self: Arc<Self>, endpoint: &Endpoint) -> Option<AuthToken>;
    /// Makes the next `get_token` log in again, unless `token` was already replaced.
    fn expire_token(&self, endpoint: &Endpoint, token: &AuthToken);
}

/// Calls `send_request` with the token for `endpoint`, and once more with a new token if `is_token_stale`.
/// `is_token_stale` must be false for a request that may have been executed.
pub(super) async fn send_with_token<F: Future>(
    provider: &Arc<dyn TokenProvider>,
    endpoint: &Endpoint,
    send_request: impl Fn(Option<AuthToken>) -> F,
    is_token_stale: fn(&F::Output) -> bool,
) -> F::Output {
    let token = provider.clone().get_token(endpoint).await;
    let result = send_request(token.clone()).await;
    let Some(stale_token) = token.filter(|_| is_token_stale(&result)) else { return result };
    provider.expire_token(endpoint, &stale_token);
    match provider.clone().get_token(endpoint).await {
        Some(new_token) if new_token != stale_token => send_request(Some(new_token)).await,
        _ => result,
    }
}
