//! System-specific resolution of targets and their options.

use super::LoginConfig;
use crate::model::{address::Endpoint, connection_options::ConnectionOptions, request::SystemOptions};

#[derive(Debug, Default)]
pub struct ParsedTargets {
    pub endpoints: Vec<Endpoint>,
    pub login: LoginConfig,
    /// The connection string as an application reads it: its endpoints before DNS resolution, and all its options.
    pub connection_string: Option<(Vec<Endpoint>, SystemOptions)>,
}

#[async_trait::async_trait]
pub trait TargetResolver: Sync {
    /// Returns the client port that corresponds to `peer_port`, to suggest when a target has a node-to-node port.
    fn get_client_port(&self, peer_port: u16) -> Option<u16>;
    /// Returns the supported options from a connection string's `path` and `user_options`, without secrets.
    fn parse_options(&self, path: &str, user_options: SystemOptions) -> anyhow::Result<SystemOptions>;
    /// Removes and returns the options that are equivalent to connection flags such as `--ca`.
    fn extract_connection_options(&self, _options: &mut SystemOptions) -> ConnectionOptions {
        ConnectionOptions::default()
    }
    /// Expands each target that represents several nodes into their endpoints.
    async fn resolve_targets(&self, targets: ParsedTargets) -> anyhow::Result<ParsedTargets> {
        Ok(targets)
    }
}
