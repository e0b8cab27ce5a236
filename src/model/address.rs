//! Network addresses and endpoints of nodes.

use serde::{Deserialize, Serialize};
use std::{fmt, net::IpAddr, str::FromStr};

/// A host and port. The host is an IP address or a plain name, so it is safe in a URL or a command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    host: AddressHost,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum AddressHost {
    Ip(IpAddr),
    Name(String),
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a host name or an IP address with a port")]
pub struct InvalidAddressError(String);

impl Address {
    pub fn new(host: &str, port: u16) -> Result<Self, InvalidAddressError> {
        let is_host_name = host.starts_with(|c: char| c.is_ascii_alphanumeric())
            && host.len() <= 253
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let host = match host.trim_start_matches('[').trim_end_matches(']').parse() {
            Ok(ip) => AddressHost::Ip(ip),
            Err(_) if is_host_name => AddressHost::Name(host.to_ascii_lowercase()),
            Err(_) => return Err(InvalidAddressError(host.into())),
        };
        Ok(Self { host, port })
    }

    /// Parses `host` or `host:port`.
    pub fn with_default_port(text: &str, port: u16) -> Result<Self, InvalidAddressError> {
        text.parse().or_else(|_| Self::new(text, port))
    }

    pub fn format_host(&self) -> String {
        match &self.host {
            AddressHost::Ip(ip) => ip.to_string(),
            AddressHost::Name(name) => name.clone(),
        }
    }

    pub fn with_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port }
    }

    pub fn is_ip(&self) -> bool {
        matches!(self.host, AddressHost::Ip(_))
    }

    fn is_loopback(&self) -> bool {
        match &self.host {
            AddressHost::Ip(ip) => ip.to_canonical().is_loopback(),
            AddressHost::Name(name) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        }
    }

    /// Whether to connect to `advertised_address`, an address reported by the node at `self`. Rejects link-local,
    /// multicast and unspecified addresses, and a loopback address unless `self` is also loopback.
    pub fn allows_advertised_address(&self, advertised_address: &Self) -> bool {
        let is_reserved = match &advertised_address.host {
            AddressHost::Ip(ip) => match ip.to_canonical() {
                IpAddr::V4(ip) => ip.is_link_local() || ip.is_multicast() || ip.is_unspecified(),
                IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.is_multicast() || ip.is_unspecified(),
            },
            // A resolver parses names such as `127.1` and `0x7f000001` as IPv4 addresses.
            AddressHost::Name(name) => matches!(url::Host::parse(name), Ok(url::Host::Ipv4(_))),
        };
        !is_reserved && (self.is_loopback() || !advertised_address.is_loopback())
    }
}

impl FromStr for Address {
    type Err = InvalidAddressError;

    fn from_str(text: &str) -> Result<Self, InvalidAddressError> {
        let create_error = || InvalidAddressError(text.into());
        let (host, port) = text.rsplit_once(':').ok_or_else(create_error)?;
        if host.contains(':') && !host.starts_with('[') {
            return Err(create_error());
        }
        Self::new(host, port.parse().map_err(|_| create_error())?)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.host {
            AddressHost::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            _ => write!(f, "{}:{}", self.format_host(), self.port),
        }
    }
}

impl TryFrom<String> for Address {
    type Error = InvalidAddressError;

    fn try_from(text: String) -> Result<Self, InvalidAddressError> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

/// A URL scheme. Each system registers its schemes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Scheme(pub &'static str);

impl Scheme {
    pub const HTTP: Self = Self("http");
    pub const HTTPS: Self = Self("https");
    /// The schemes that a stored file can contain: those of every registered system.
    pub const NAMES: [&str; 6] = ["http", "https", "zk", "mongodb", "mongodb+srv", "etcd"];
}

impl<'de> Deserialize<'de> for Scheme {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let create_error = || serde::de::Error::custom(format!("this release cannot read {name}://; upgrade quorate"));
        Self::NAMES
            .into_iter()
            .find(|known_name| known_name.eq_ignore_ascii_case(&name))
            .map(Self)
            .ok_or_else(create_error)
    }
}

/// An address and its protocol scheme.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub scheme: Scheme,
    pub address: Address,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", self.scheme.0, self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_address(text: &str) -> Address {
        text.parse().unwrap()
    }

    #[test]
    fn rejects_hosts_with_option_or_shell_syntax() {
        for text in ["-oProxyCommand=x:22", "a;b:1", "$(id):1", "a b:1", ":1", "::1:9200"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn formats_ipv6_brackets_only_with_a_port() {
        assert_eq!(parse_address("[::1]:9200").to_string(), "[::1]:9200");
        assert_eq!(Address::with_default_port("[::1]", 9300).unwrap().format_host(), "::1");
    }

    #[test]
    fn rejects_loopback_and_link_local_advertised_by_remote_node() {
        for loopback_address in ["127.0.0.1:1", "[::ffff:127.0.0.1]:1", "127.1:1", "0x7f000001:1", "a.localhost.:1"] {
            assert!(
                !parse_address("es1:9200").allows_advertised_address(&parse_address(loopback_address)),
                "{loopback_address}"
            );
        }
        assert!(
            parse_address("es1:9200").allows_advertised_address(&parse_address("1a2b3c4d5e6f:1"))
                && parse_address("es1:9200").allows_advertised_address(&parse_address("db_1.x:1"))
        );
        assert!(!parse_address("es1:9200").allows_advertised_address(&parse_address("169.254.0.7:9200")));
        assert!(parse_address("localhost:9200").allows_advertised_address(&parse_address("127.0.0.2:9200")));
    }
}
