//! Authentication options, and reading of the password or token.

use crate::{
    model::connection_options::{PASSWORD_ENV, TokenKind},
    transport::{AuthToken, Credentials, LoginConfig},
    util::{
        redact,
        text::{read_user_file, truncate_line},
    },
};
use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use std::{io::IsTerminal, path::PathBuf, process::Stdio};
use tokio::process::Command;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthOptions {
    pub user: Option<String>,
    #[serde(rename = "token")]
    pub token_kind: Option<TokenKind>,
    pub password_env: Option<String>,
    pub password_file: Option<PathBuf>,
    pub password_command: Option<String>,
}

impl AuthOptions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn count_password_sources(&self) -> usize {
        [self.password_env.is_some(), self.password_file.is_some(), self.password_command.is_some()]
            .into_iter()
            .map(usize::from)
            .sum()
    }

    /// Fills unset options from `fallback`. Inherits its password source only if the user and token kind match.
    pub fn with_fallback(self, fallback: &Self) -> Self {
        let is_identity_unset = self.user.is_none() && self.token_kind.is_none();
        let (user, token_kind) = if is_identity_unset {
            (fallback.user.clone(), fallback.token_kind)
        } else {
            (self.user.clone(), self.token_kind)
        };
        let is_same_identity = (&user, token_kind) == (&fallback.user, fallback.token_kind);
        Self {
            user,
            token_kind,
            ..if self.count_password_sources() == 0 && is_same_identity { fallback.clone() } else { self }
        }
    }

    /// Completes `login` with the user and password, or the token. A password in the target URL takes precedence.
    pub async fn resolve_login(&self, mut login: LoginConfig) -> anyhow::Result<LoginConfig> {
        let url_password = login.credentials.take().and_then(|credentials| credentials.password);
        let is_certificate_auth = login.options.get("authMechanism").is_some_and(|name| name.ends_with("X509"));
        match (&self.user, self.token_kind) {
            (Some(user), _) => {
                let password = if url_password.is_some() || is_certificate_auth {
                    url_password
                } else {
                    Some(self.read_secret(&format!("password for {user}")).await?.into())
                };
                password.iter().map(ExposeSecret::expose_secret).for_each(|password| {
                    redact::register_secret(password);
                    redact::register_secret(&BASE64_STANDARD.encode(format!("{user}:{password}")));
                });
                login.credentials = Some(Credentials { user: user.clone(), password });
            }
            (None, Some(kind)) => {
                let mut secret = self.read_secret(&format!("{} token", kind.get_auth_scheme())).await?;
                redact::register_secret(&secret);
                if kind == TokenKind::ApiKey && secret.contains(':') {
                    secret = BASE64_STANDARD.encode(secret);
                    redact::register_secret(&secret);
                }
                login.token = Some(AuthToken(format!("{} {}", kind.get_auth_scheme(), secret.trim()).into()));
            }
            (None, None) => {
                ensure!(self.count_password_sources() == 0, "a password needs --user, or --token for a key or a token")
            }
        }
        Ok(login)
    }

    async fn read_secret(&self, secret_label: &str) -> anyhow::Result<String> {
        let variable_name = self.password_env.as_deref().unwrap_or(PASSWORD_ENV);
        let text = if let Some(file) = &self.password_file {
            read_user_file(file)?
        } else if let Some(command) = &self.password_command {
            // The command inherits stdin, so that a password manager can prompt for its passphrase.
            let output = Command::new("sh")
                .args(["-c", command])
                .stdin(Stdio::inherit())
                .stdout(Stdio::piped())
                .kill_on_drop(true)
                .spawn()?
                .wait_with_output()
                .await?;
            ensure!(output.status.success(), "the password command failed, with {}", output.status);
            String::from_utf8_lossy(&output.stdout).into()
        } else if let Ok(secret) = std::env::var(variable_name) {
            secret
        } else {
            ensure!(
                std::io::stdin().is_terminal(),
                "there is no {secret_label}: ${variable_name} is not set. Set it, or give --password-file or --password-command"
            );
            rpassword::prompt_password(format!("The {}: ", truncate_line(secret_label, 100)))?
        };
        let first_line = text.lines().next().filter(|line| !line.is_empty());
        Ok(first_line.with_context(|| format!("the {secret_label} is empty"))?.into())
    }
}
