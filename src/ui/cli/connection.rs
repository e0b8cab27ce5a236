//! The connection arguments of the commands that poll live nodes.

use crate::{
    app::{cluster_file::ClusterFile, connection::ResolvedConnection, poller::DEFAULT_POLL_TIMEOUT, target},
    model::{
        address::Address,
        connection_options::{ConnectionOptions, SocksProxy, TokenKind},
    },
    transport::{ParsedTargets, auth::AuthOptions},
    util::error::mark_usage_error,
};
use anyhow::{Context, ensure};
use clap::{Args, ValueEnum, builder::PossibleValue};
use std::{path::PathBuf, time::Duration};
use strum::VariantArray;

#[derive(Args, Clone)]
pub struct ConnectionArgs {
    /// A cluster file from `quorate init`; it makes targets optional
    #[arg(long = "cluster", value_name = "FILE")]
    pub cluster_file_path: Option<PathBuf>,
    /// The response timeout for each node
    #[arg(long, default_value = "2s", value_parser = parse_timeout)]
    pub timeout: Duration,
    #[command(flatten)]
    pub login_args: LoginArgs,
}

#[derive(Args, Clone, Default)]
pub struct LoginArgs {
    #[command(flatten)]
    auth: AuthArgs,
    #[command(flatten)]
    network: NetworkArgs,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Logging in")]
struct AuthArgs {
    /// The user name. The password is read from $QUORATE_PASSWORD, or else from a prompt
    #[arg(long, conflicts_with = "token_kind")]
    user: Option<String>,
    /// Log in with this kind of token, which is read like a password
    #[arg(long = "token", value_name = "KIND")]
    token_kind: Option<TokenKind>,
    /// Read the password from this environment variable
    #[arg(long, value_name = "NAME", group = "secret")]
    password_env: Option<String>,
    /// Read the password from this file
    #[arg(long, value_name = "FILE", group = "secret")]
    password_file: Option<PathBuf>,
    /// Read the password from the first line of this shell command's output
    #[arg(long, value_name = "COMMAND", group = "secret")]
    password_command: Option<String>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Connecting")]
struct NetworkArgs {
    /// The CA that signed the nodes' certificates, as PEM
    #[arg(long = "ca", value_name = "FILE")]
    ca_path: Option<PathBuf>,
    /// A client certificate, as PEM
    #[arg(long = "cert", value_name = "FILE")]
    cert_path: Option<PathBuf>,
    /// The private key of --cert, if it is in a separate file
    #[arg(long = "key", value_name = "FILE")]
    key_path: Option<PathBuf>,
    /// Do not verify the nodes' certificates; shown on screen and recorded in the bundle
    #[arg(long = "insecure")]
    is_insecure: bool,
    /// A SOCKS5 proxy, such as that of `ssh -D 1080`
    #[arg(long, value_name = "HOST:PORT")]
    proxy: Option<SocksProxy>,
    /// An open port near the cluster, to distinguish node failures from a local network failure
    #[arg(long = "reference", value_name = "HOST:PORT")]
    reference_address: Option<Address>,
}

impl ValueEnum for TokenKind {
    fn value_variants<'a>() -> &'a [Self] {
        Self::VARIANTS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(<&str>::from(self)))
    }
}

impl LoginArgs {
    pub fn to_auth_options(&self) -> AuthOptions {
        let AuthArgs { user, token_kind, password_env, password_file, password_command } = self.auth.clone();
        AuthOptions { user, token_kind, password_env, password_file, password_command }
    }

    pub fn to_connection_options(&self) -> ConnectionOptions {
        let NetworkArgs { ca_path, cert_path, key_path, is_insecure, proxy, reference_address } = self.network.clone();
        ConnectionOptions { ca_path, cert_path, key_path, is_insecure, proxy, reference_address }
    }
}

impl Default for ConnectionArgs {
    fn default() -> Self {
        Self { cluster_file_path: None, timeout: DEFAULT_POLL_TIMEOUT, login_args: LoginArgs::default() }
    }
}

pub fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = humantime::parse_duration(text).context("expected a duration such as 500ms or 5s")?;
    ensure!(
        (Duration::from_millis(100)..=Duration::from_secs(600)).contains(&timeout),
        "the duration must be between 100ms and 10m"
    );
    Ok(timeout)
}

impl ConnectionArgs {
    pub async fn connect_to_cluster(&self, targets: &[String]) -> anyhow::Result<ResolvedConnection> {
        let should_use_cluster_file = targets.is_empty() && self.cluster_file_path.is_some();
        let targets = if should_use_cluster_file {
            ParsedTargets::default()
        } else {
            target::parse_targets(targets).map_err(mark_usage_error)?
        };
        let cluster_file =
            self.cluster_file_path.as_deref().map(ClusterFile::read_from_path).transpose().map_err(mark_usage_error)?;
        let (auth_options, connection_options) =
            (self.login_args.to_auth_options(), self.login_args.to_connection_options());
        ResolvedConnection::new(targets, cluster_file, auth_options, connection_options).await.map_err(mark_usage_error)
    }
}
