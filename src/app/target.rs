//! Parses target arguments into endpoints.

use crate::{
    model::{
        address::{Address, Endpoint, Scheme},
        request::SystemOptions,
        system::SchemeSpec,
    },
    systems::{self, SystemRegistration},
    transport::{Credentials, ParsedTargets},
    util::{redact, text::suggest_name},
};
use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use percent_encoding::percent_decode_str;
use url::Url;

const TARGET_HINT: &str = "Give a node's own address, such as http://es1:9200, zk://zk1:2181 or mongodb://db1:27017";

/// Parses URLs, connection strings, bare `host:port`s and comma-separated lists of them.
pub fn parse_targets(arguments: &[String]) -> anyhow::Result<ParsedTargets> {
    let mut targets = ParsedTargets::default();
    for argument in arguments {
        let (host_list, all_options, options) =
            split_options(argument.trim()).with_context(|| format!("bad target `{}`", redact_target(argument)))?;
        targets.login.options.extend(options);
        // In `https://a:9200,b:9200` the scheme covers the whole list: TLS is never downgraded.
        let mut scheme_spec = None;
        for target_text in split_host_list(host_list) {
            let (endpoint, credentials) = parse_endpoint(target_text, scheme_spec)
                .with_context(|| format!("bad target `{}`", redact_target(target_text)))?;
            scheme_spec = systems::find_scheme_spec(endpoint.scheme.0).map(|(_, scheme_spec)| scheme_spec);
            if let Some(credentials) = credentials {
                ensure!(
                    targets
                        .login
                        .credentials
                        .as_ref()
                        .is_none_or(|existing_credentials| existing_credentials.user == credentials.user
                            && existing_credentials.expose_password() == credentials.expose_password()),
                    "the targets carry different credentials; one user and password serve the whole cluster"
                );
                targets.login.credentials = Some(credentials);
            }
            targets.endpoints.push(endpoint);
        }
        if arguments.len() == 1 && host_list.contains("://") {
            targets.connection_string = Some((targets.endpoints.clone(), all_options));
        }
    }
    detect_system(&targets.endpoints)?;
    targets.endpoints = targets.endpoints.into_iter().unique_by(|endpoint| endpoint.address.clone()).collect();
    Ok(targets)
}

pub fn detect_system<'a>(
    endpoints: impl IntoIterator<Item = &'a Endpoint>,
) -> anyhow::Result<&'static SystemRegistration> {
    let systems = endpoints.into_iter().filter_map(|endpoint| Some(systems::find_scheme_spec(endpoint.scheme.0)?.0));
    match systems.unique_by(|system| system.adapter.spec.name).collect_vec().as_slice() {
        [] => bail!("no target given. {TARGET_HINT}, or --cluster FILE"),
        [single_system] => Ok(*single_system),
        [first_system, second_system, ..] => {
            bail!(
                "the targets mix {} and {}; give one cluster",
                first_system.adapter.spec.name,
                second_system.adapter.spec.name
            )
        }
    }
}

fn is_http_scheme(scheme: Scheme) -> bool {
    [Scheme::HTTP, Scheme::HTTPS].contains(&scheme)
}

/// Splits a connection string after its last host. Returns `(host_list, all_options, supported_options)`.
fn split_options(argument: &str) -> anyhow::Result<(&str, SystemOptions, SystemOptions)> {
    let scheme_match = argument.split_once("://").and_then(|(scheme, _)| systems::find_scheme_spec(scheme));
    let Some((system, scheme_spec)) = scheme_match.filter(|(_, scheme_spec)| !is_http_scheme(scheme_spec.scheme))
    else {
        return Ok((argument, SystemOptions::new(), SystemOptions::new()));
    };
    let (base_url, query) = argument.split_once('?').unwrap_or((argument, ""));
    ensure!(base_url.contains('@') || !query.contains('@'), "write a `?` in a password as %3F");
    let last_host_index =
        base_url.rfind('@').max(base_url.rfind("://").map(|index| index + 3)).unwrap_or(scheme_spec.scheme.0.len());
    let (host_list, path) = base_url
        .split_at(base_url[last_host_index..].find('/').map_or(base_url.len(), |index| last_host_index + index));
    let all_options: SystemOptions = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    Ok((
        host_list,
        all_options.clone(),
        system.target_resolver.parse_options(path.trim_start_matches('/'), all_options)?,
    ))
}

/// Splits at commas, except those inside a password.
fn split_host_list(host_list: &str) -> impl Iterator<Item = &str> {
    let is_inside_password = |comma_index: usize| {
        let (prefix, suffix) = host_list.split_at(comma_index);
        let is_user_info_open = prefix.rsplit_once("://").is_some_and(|(_, remainder)| !remainder.contains('@'));
        is_user_info_open && suffix.split_once('@').is_some_and(|(remainder, _)| !remainder.contains("://"))
    };
    let comma_indices = host_list
        .match_indices(',')
        .map(|(separator_index, _)| separator_index)
        .filter(move |&separator_index| !is_inside_password(separator_index));
    let mut start_index = 0;
    let target_texts = comma_indices
        .chain([host_list.len()])
        .map(move |end_index| host_list[std::mem::replace(&mut start_index, end_index + 1)..end_index].trim());
    target_texts.filter(|target_text| !target_text.is_empty())
}

/// Masks the password in a partially typed target. Text after a colon counts as a password unless it is a port.
pub fn mask_password(user_input: &str) -> String {
    let start_index = user_input.find("://").map_or(0, |index| index + 3);
    let end_index = user_input.rfind('@').filter(|&index| index >= start_index);
    let Some(colon_index) =
        user_input[start_index..end_index.unwrap_or(user_input.len())].find(':').map(|index| start_index + index + 1)
    else {
        return user_input.into();
    };
    let remainder = user_input[colon_index..].trim_start_matches(|c: char| c.is_ascii_digit());
    let is_port = end_index.is_none()
        && (remainder.is_empty() || remainder.starts_with(['/', ',', '?', ' ']) || user_input.contains('['));
    let end_index = if is_port { colon_index } else { end_index.unwrap_or(user_input.len()) };
    format!(
        "{}{}{}",
        &user_input[..colon_index],
        "*".repeat(user_input[colon_index..end_index].chars().count()),
        &user_input[end_index..]
    )
}

/// Masks everything before the last `@`, because the password's position in an invalid target is unknown.
fn redact_target(target_text: &str) -> String {
    match target_text.rsplit_once('@') {
        Some((_, remainder)) => format!("{}@{}", redact::MASK, redact::mask_secrets(remainder)),
        None => redact::mask_secrets(target_text).into(),
    }
}

fn parse_host_port(target_text: &str, inherited_spec: Option<&SchemeSpec>) -> anyhow::Result<Endpoint> {
    let address = match inherited_spec.filter(|scheme_spec| !is_http_scheme(scheme_spec.scheme)) {
        Some(scheme_spec) => Address::with_default_port(target_text, scheme_spec.default_port).ok(),
        None => target_text.parse().ok(),
    };
    let address = address.with_context(|| format!("expected a URL or host:port. {TARGET_HINT}"))?;
    let port = address.port;
    let find_scheme_by_port = || {
        let mut scheme_specs = systems::list_scheme_specs().map(|(_, scheme_spec)| scheme_spec);
        scheme_specs
            .find(|scheme_spec| scheme_spec.well_known_ports.as_ref().is_some_and(|ports| ports.contains(&port)))
    };
    match (
        inherited_spec.or_else(find_scheme_by_port),
        systems::REGISTRY.iter().find_map(|system| system.target_resolver.get_client_port(port)),
    ) {
        (Some(scheme_spec), _) => Ok(Endpoint { scheme: scheme_spec.scheme, address }),
        (None, Some(port)) => bail!("that is the node-to-node port; try {}", address.with_port(port)),
        (None, None) => bail!(
            "port {port} matches no supported system; write http://{address}, or another of {}",
            systems::REGISTRY.iter().map(|system| format!("{}://", system.adapter.spec.schemes[0].scheme.0)).join(", ")
        ),
    }
}

fn parse_endpoint(
    target_text: &str,
    inherited_spec: Option<&SchemeSpec>,
) -> anyhow::Result<(Endpoint, Option<Credentials>)> {
    if !target_text.contains("://") {
        return Ok((parse_host_port(target_text, inherited_spec)?, None));
    }
    let url = Url::parse(target_text).map_err(|error| anyhow::anyhow!("{error}. {TARGET_HINT}"))?;
    let Some((_, scheme_spec)) = systems::find_scheme_spec(url.scheme()) else {
        let known_schemes = systems::list_scheme_specs().map(|(_, scheme_spec)| scheme_spec.scheme.0);
        bail!("unknown scheme `{}`; {}", url.scheme(), suggest_name(url.scheme(), known_schemes));
    };
    // An API path such as /_cat/nodes still identifies the node; any other path implies a reverse proxy.
    ensure!(["", "/"].contains(&url.path()) || url.path().starts_with("/_"), "unexpected URL path. {TARGET_HINT}");
    let address = Address::new(url.host_str().unwrap_or_default(), url.port().unwrap_or(scheme_spec.default_port))?;
    let decode_percent_encoding = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let credentials = (!url.username().is_empty()).then(|| Credentials {
        user: decode_percent_encoding(url.username()),
        password: url.password().map(|password| decode_percent_encoding(password).into()),
    });
    Ok((Endpoint { scheme: scheme_spec.scheme, address }, credentials))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_urls(argument: &str) -> Vec<String> {
        parse_targets(&[argument.into()]).unwrap().endpoints.iter().map(Endpoint::to_string).collect()
    }

    fn get_parse_error(argument: &str) -> String {
        format!("{:#}", parse_targets(&[argument.into()]).unwrap_err())
    }

    #[test]
    fn applies_scheme_to_list_and_removes_duplicates() {
        assert_eq!(parse_urls("https://a:9200, b:9200,A:9200,"), ["https://a:9200", "https://b:9200"]);
    }

    #[test]
    fn parses_endpoint_from_api_url() {
        assert_eq!(parse_urls("http://[::1]:9200/_cat/nodes?v"), ["http://[::1]:9200"]);
    }

    #[test]
    fn parses_connection_string_hosts_and_supported_options() {
        assert_eq!(parse_urls("zk://a,b:2182/kafka"), ["zk://a:2181", "zk://b:2182"]);
        assert_eq!(parse_urls("a:27018"), ["mongodb://a:27018"]);
        let connection_string = "mongodb://u:p@a,[::1]:27018/shop?replicaSet=rs0&compressors=zlib,zstd&ssl=true";
        assert_eq!(parse_urls(connection_string), ["mongodb://a:27017", "mongodb://[::1]:27018"]);
        let options = parse_targets(&[connection_string.into()]).unwrap().login.options;
        assert_eq!(options, [("database".into(), "shop".into()), ("tls".into(), "true".into())].into());
        assert!(get_parse_error("zk://a:2181,http://b:9200").contains("give one cluster"));
    }

    #[test]
    fn accepts_comma_in_password() {
        let targets = parse_targets(&["http://u:a,b%40@x:9200,y:9200".into()]).unwrap();
        assert_eq!(targets.endpoints.len(), 2);
        assert_eq!(targets.login.credentials.unwrap().expose_password(), Some("a,b@"));
    }

    #[test]
    fn masks_password_in_partial_input() {
        assert_eq!(mask_password("https://u:hunt"), "https://u:****");
        assert_eq!(mask_password("https://u:1st"), "https://u:***");
        assert_eq!(mask_password("https://u:123@a:9200"), "https://u:***@a:9200");
        assert_eq!(mask_password("http://a:9200,b:9200"), "http://a:9200,b:9200");
    }

    #[test]
    fn suggests_corrections_for_invalid_targets() {
        assert!(get_parse_error("htp://a:9200").contains("did you mean `http`?"));
        assert!(get_parse_error("a:9301").contains("try a:9201"));
        assert!(get_parse_error("a").contains("http://es1:9200"));
        assert!(get_parse_error("http://a:92000").contains("invalid port"));
    }

    #[test]
    fn omits_password_from_errors() {
        for target in [
            "htp://u:hunter2@a:9200",
            "u:hunter2@a:9200",
            "http://u:hun/ter2@a:9200",
            "mongodb://u:hun?ter2@a",
            "mongodb://a/?proxyPassword=hunter2",
        ] {
            assert!(!get_parse_error(target).contains("ter2"), "{}", get_parse_error(target));
        }
    }
}
