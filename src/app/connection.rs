//! The settings and clients for connecting to a cluster.

use super::{cluster_file::ClusterFile, poller::Poller, target};
use crate::{
    engine::{incident::EngineSettings, system::SystemAdapter},
    model::{
        address::{Endpoint, Scheme},
        connection_options::ConnectionOptions,
        diagnosis::Diagnosis,
        request::SystemOptions,
    },
    salvage::{LiveStoreProvider, StoreProvider},
    transport::{LiveTransport, ParsedTargets, Transport, auth::AuthOptions, tls},
    util::error::mark_runtime_error,
};
use anyhow::ensure;
use std::{sync::Arc, time::Duration};

/// `transport` sends requests, which are recorded as evidence. `store_provider` accesses user records, which are not.
#[derive(Clone)]
pub struct ClusterConnection {
    pub transport: Arc<dyn Transport>,
    pub store_provider: Arc<dyn StoreProvider>,
}

/// The settings of this process, from the command line and the cluster file.
#[derive(Clone, Default)]
pub struct IncidentConfig {
    pub cluster_file: Option<ClusterFile>,
    pub can_execute: bool,
    /// The user or token kind that rendered commands authenticate with.
    pub auth_options: AuthOptions,
    pub options: SystemOptions,
    pub connection_options: ConnectionOptions,
    /// In a drill, the names of the host checks that the simulation implements.
    pub simulated_checks: Option<Vec<&'static str>>,
}

impl IncidentConfig {
    pub fn get_engine_settings(&self) -> EngineSettings<'_> {
        EngineSettings {
            host_commands: self.cluster_file.as_ref().map(|cluster_file| cluster_file as _),
            can_execute: self.can_execute,
            user: self.auth_options.user.as_deref(),
            token_kind: self.auth_options.token_kind,
            system_options: &self.options,
            connection_options: &self.connection_options,
            simulated_checks: self.simulated_checks.as_deref(),
        }
    }
}

pub struct ResolvedConnection {
    pub targets: ParsedTargets,
    pub system: &'static SystemAdapter,
    pub config: IncidentConfig,
    pub cluster_connection: ClusterConnection,
}

impl ResolvedConnection {
    /// Merges the settings. Precedence: the command-line flags, then the `targets` URLs, then the cluster file.
    pub async fn new(
        mut targets: ParsedTargets,
        mut cluster_file: Option<ClusterFile>,
        mut auth_options: AuthOptions,
        connection_options: ConnectionOptions,
    ) -> anyhow::Result<Self> {
        let (file_settings, login) = (cluster_file.clone().unwrap_or_default(), &mut targets.login);
        if let Some(user) = login.credentials.as_ref().map(|credentials| credentials.user.clone()) {
            ensure!(
                auth_options.token_kind.is_none() && *auth_options.user.get_or_insert(user.clone()) == user,
                "the target URL has the user {user}, which conflicts with --user or --token"
            );
        }
        for (name, value) in file_settings.options {
            login.options.entry(name).or_insert(value);
        }
        let members = file_settings.nodes.iter().map(|node| &node.url);
        if targets.endpoints.is_empty() {
            targets.endpoints.extend(members.clone().cloned());
        }
        let system = target::detect_system(targets.endpoints.iter().chain(members))?;
        let auth_options = auth_options.with_fallback(&file_settings.auth);
        *login = auth_options.resolve_login(std::mem::take(login)).await?;
        login.connection_options = validate_tls_files(
            connection_options
                .with_fallback(&system.target_resolver.extract_connection_options(&mut login.options))
                .with_fallback(&file_settings.connection_options),
        )?;
        if login.connection_options.has_tls_options() {
            let members =
                cluster_file.iter_mut().flat_map(|cluster_file| &mut cluster_file.nodes).map(|node| &mut node.url);
            let http_endpoints =
                targets.endpoints.iter_mut().chain(members).filter(|endpoint| endpoint.scheme == Scheme::HTTP);
            http_endpoints.for_each(|endpoint: &mut Endpoint| endpoint.scheme = Scheme::HTTPS);
        }
        // This step resolves names and logs in, so its failure is not a usage error.
        let targets = system.target_resolver.resolve_targets(targets).await.map_err(mark_runtime_error)?;
        let login = &targets.login;
        let config = IncidentConfig {
            cluster_file,
            auth_options,
            options: login.options.clone(),
            connection_options: login.connection_options.clone(),
            ..IncidentConfig::default()
        };
        let cluster_connection = ClusterConnection {
            store_provider: Arc::new(LiveStoreProvider { factory: system.store_factory, login: login.clone() }),
            transport: Arc::new(LiveTransport::new(login.clone())),
        };
        Ok(Self { targets, system: &system.adapter, config, cluster_connection })
    }

    /// Polls the cluster once.
    pub async fn diagnose_cluster(&self, timeout: Duration) -> Diagnosis {
        self.create_poller(timeout).poll_cluster().await.diagnosis
    }

    pub fn create_poller(&self, timeout: Duration) -> Poller {
        Poller::new(
            self.cluster_connection.transport.clone(),
            self.system,
            &self.targets.endpoints,
            &self.config,
            timeout,
        )
    }
}

/// Makes the TLS paths absolute and loads the files, so that an invalid file is one error, not a failure per node.
fn validate_tls_files(mut options: ConnectionOptions) -> anyhow::Result<ConnectionOptions> {
    for path in options.list_paths_mut() {
        *path = std::path::absolute(&path)?;
    }
    if options.list_paths_mut().next().is_some() {
        tls::build_client_config(&options)?;
    }
    Ok(options)
}
