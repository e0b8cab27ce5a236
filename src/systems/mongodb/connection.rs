//! Filters connection string options, resolves SRV records, and builds the equivalent `mongosh` command line.

use super::{SCHEME, SRV_SCHEME};
use crate::{
    engine::system::{AdminCall, AdminCommandBuilder, AdminCommandError},
    model::{
        address::{Address, Endpoint},
        connection_options::{ConnectionOptions, SocksProxy},
        request::{MongoRequest, SystemOptions, TransportRequest},
    },
    transport::ParsedTargets,
};
use anyhow::{Context, bail, ensure};
use mongodb::options::{ClientOptions, Tls};
use serde_json::{Map, Value};
use std::time::Duration;

const SUPPORTED_OPTIONS: [&str; 10] = [
    "authSource",
    "authMechanism",
    "tls",
    "tlsCAFile",
    "tlsCertificateKeyFile",
    "tlsInsecure",
    "tlsAllowInvalidCertificates",
    "proxyHost",
    "proxyPort",
    "srvServiceName",
];
/// An unsupported option with one of these prefixes is an error: ignoring it would change how the client connects.
const UNSUPPORTED_PREFIXES: [&str; 4] = ["tls", "ssl", "proxy", "auth"];
const DNS_TIMEOUT: Duration = Duration::from_secs(10);

/// Retains the `SUPPORTED_OPTIONS`. Others, such as timeouts and write concern, affect only the application.
pub fn filter_options(database: &str, user_options: SystemOptions) -> anyhow::Result<SystemOptions> {
    let mut retained_options = SystemOptions::new();
    for (name, value) in user_options {
        let name = if name.eq_ignore_ascii_case("ssl") { "tls" } else { &name };
        match SUPPORTED_OPTIONS.into_iter().find(|supported_name| supported_name.eq_ignore_ascii_case(name)) {
            Some("tls") => {
                let value = value.to_lowercase();
                ensure!(["true", "false"].contains(&value.as_str()), "option `tls` must be true or false");
                retained_options.insert("tls".into(), value);
            }
            Some(supported_name) => drop(retained_options.insert(supported_name.into(), value)),
            None if value != "false"
                && UNSUPPORTED_PREFIXES.iter().any(|prefix| name.to_lowercase().starts_with(prefix)) =>
            {
                bail!("the option `{name}` is not supported; expected one of: {}", SUPPORTED_OPTIONS.join(", "))
            }
            None => {}
        }
    }
    if retained_options.iter().any(|(name, value)| name.starts_with("tls") && name != "tls" && value != "false") {
        retained_options.entry("tls".into()).or_insert("true".into());
    }
    ensure!(
        !retained_options.contains_key("proxyHost")
            || take_connection_options(&mut retained_options.clone()).proxy.is_some(),
        "`proxyHost` and `proxyPort` must be a valid host and port"
    );
    if !database.is_empty() && retained_options.get("authMechanism").is_none_or(|name| name.starts_with("SCRAM")) {
        retained_options.entry(DATABASE_OPTION.into()).or_insert(database.into());
    }
    Ok(retained_options)
}

pub fn take_connection_options(options: &mut SystemOptions) -> ConnectionOptions {
    let mut take_option = |name: &str| options.remove(name);
    let port = take_option("proxyPort").map_or(Some(1080), |port| port.parse().ok());
    ConnectionOptions {
        ca_path: take_option("tlsCAFile").map(Into::into),
        cert_path: take_option("tlsCertificateKeyFile").map(Into::into),
        is_insecure: [take_option("tlsInsecure"), take_option("tlsAllowInvalidCertificates")]
            .contains(&Some("true".into())),
        proxy: take_option("proxyHost")
            .zip(port)
            .and_then(|(host, port)| Address::new(&host, port).ok())
            .map(SocksProxy),
        ..ConnectionOptions::default()
    }
}

/// The database in the URI path. It is the authentication database unless `authSource` or a TXT record overrides it.
const DATABASE_OPTION: &str = "database";

pub async fn resolve_srv_targets(mut targets: ParsedTargets) -> anyhow::Result<ParsedTargets> {
    ensure!(
        targets.login.token.is_none(),
        crate::util::error::UsageError(
            "MongoDB takes no token; log in with --user, or with --cert and ?authMechanism=MONGODB-X509".into()
        )
    );
    let options = &mut targets.login.options;
    for seed in targets.endpoints.extract_if(.., |endpoint| endpoint.scheme == SRV_SCHEME).collect::<Vec<_>>() {
        let (host, service_name) =
            (seed.address.format_host(), options.remove("srvServiceName").unwrap_or("mongodb".into()));
        let service_name = url::form_urlencoded::byte_serialize(service_name.as_bytes()).collect::<String>();
        // The driver reads a TXT record's authSource only if the URI has credentials, hence the placeholder `u:p`.
        let lookup = ClientOptions::parse(format!("mongodb+srv://u:p@{host}/?srvServiceName={service_name}"));
        let resolved_options = tokio::time::timeout(DNS_TIMEOUT, lookup.into_future()).await;
        let resolved_options = resolved_options
            .context("the DNS lookup timed out")
            .and_then(|resolved_options| resolved_options.map_err(|error| anyhow::anyhow!("{}", error.kind)));
        let resolved_options = resolved_options.with_context(|| {
            format!("cannot look up the members of {host}; give their own addresses, as mongodb://a,b,c")
        })?;
        options
            .entry("tls".into())
            .or_insert_with(|| matches!(resolved_options.tls, Some(Tls::Enabled(_))).to_string());
        if let Some(auth_source) = resolved_options.credential.and_then(|credential| credential.source) {
            options.entry("authSource".into()).or_insert(auth_source);
        }
        for host in resolved_options.hosts {
            targets.endpoints.push(Endpoint {
                scheme: SCHEME,
                address: Address::with_default_port(&host.to_string(), super::DEFAULT_PORT)?,
            });
        }
    }
    if let Some(database) = options.remove(DATABASE_OPTION) {
        options.entry("authSource".into()).or_insert(database);
    }
    Ok(targets)
}

impl AdminCommandBuilder for super::MongoDb {
    /// Returns the request and the equivalent `mongosh` argv. The argv has no password, because `mongosh` prompts for it.
    fn build_admin_request(&self, call: AdminCall) -> Result<(TransportRequest, Vec<String>), AdminCommandError> {
        let command: Map<String, Value> =
            serde_json::from_str(call.command).map_err(AdminCommandError::NotJsonObject)?;
        let command = Value::Object(command).to_string();
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        query.append_pair("directConnection", "true").extend_pairs(call.system_options);
        if let Some(SocksProxy(proxy)) = &call.connection_options.proxy {
            query.append_pair("proxyHost", &proxy.format_host()).append_pair("proxyPort", &proxy.port.to_string());
        }
        let query = query.finish();
        let tls_arguments = call.connection_options.has_tls_options().then(|| "--tls".into()).into_iter();
        let tls_arguments = tls_arguments.chain(call.connection_options.to_cli_arguments([
            "--tlsCAFile",
            "--tlsCertificateKeyFile",
            "",
            "--tlsAllowInvalidCertificates",
            "",
        ]));
        let eval_argument = match command.contains("\"$") {
            true => format!("EJSON.deserialize({command})"),
            false => command.clone(),
        };
        let login_arguments = call.user.iter().flat_map(|user| ["-u".to_owned(), (*user).into()]);
        let argv = ["mongosh".into(), format!("{}/?{query}", call.endpoint)]
            .into_iter()
            .chain(tls_arguments)
            .chain(login_arguments);
        let argv = argv.chain(["--quiet".into(), "--eval".into(), format!("db.adminCommand({eval_argument})")]);
        let request = MongoRequest {
            address: call.endpoint.address.clone(),
            database: "admin".into(),
            command,
            is_anonymous: false,
        };
        Ok((TransportRequest::Mongo(request), argv.collect()))
    }
}
