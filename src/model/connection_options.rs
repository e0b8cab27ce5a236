//! Connection and login settings that hold no secret.

use super::{
    address::{Address, InvalidAddressError},
    request::SystemOptions,
};
use serde::{Deserialize, Serialize};
use std::{path::PathBuf, str::FromStr};

/// Connection settings. They contain no secrets, so the bundle records them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConnectionOptions {
    #[serde(rename = "ca")]
    pub ca_path: Option<PathBuf>,
    #[serde(rename = "cert")]
    pub cert_path: Option<PathBuf>,
    #[serde(rename = "key")]
    pub key_path: Option<PathBuf>,
    #[serde(rename = "insecure", skip_serializing_if = "std::ops::Not::not")]
    pub is_insecure: bool,
    pub proxy: Option<SocksProxy>,
    /// An open port near the cluster, which distinguishes node failures from a local network failure.
    #[serde(rename = "reference")]
    pub reference_address: Option<Address>,
}

impl ConnectionOptions {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn has_tls_options(&self) -> bool {
        self.ca_path.is_some() || self.cert_path.is_some() || self.is_insecure
    }

    pub fn uses_tls(&self, options: &SystemOptions) -> bool {
        self.has_tls_options() || options.get("tls").is_some_and(|tls| tls == "true")
    }

    pub fn list_paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.ca_path, &mut self.cert_path, &mut self.key_path].into_iter().flatten()
    }

    pub fn with_fallback(self, fallback: &Self) -> Self {
        let fallback = fallback.clone();
        let (cert_path, key_path) = if self.cert_path.is_some() {
            (self.cert_path, self.key_path)
        } else {
            (fallback.cert_path, self.key_path.or(fallback.key_path))
        };
        Self {
            // An explicit `ca` requests verification, so it overrides `fallback.insecure`.
            is_insecure: self.is_insecure || fallback.is_insecure && self.ca_path.is_none(),
            ca_path: self.ca_path.or(fallback.ca_path),
            cert_path,
            key_path,
            proxy: self.proxy.or(fallback.proxy),
            reference_address: self.reference_address.or(fallback.reference_address),
        }
    }

    /// Formats these options as another program's arguments, given its flag names. An empty name omits that value.
    pub fn to_cli_arguments(
        &self,
        [ca_flag, cert_flag, key_flag, insecure_flag, proxy_flag]: [&str; 5],
    ) -> Vec<String> {
        let format_path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let flag_values = [
            (ca_flag, format_path(&self.ca_path)),
            (cert_flag, format_path(&self.cert_path)),
            (key_flag, format_path(&self.key_path)),
            (proxy_flag, self.proxy.clone().map(Into::into)),
        ];
        let argument_pairs = flag_values
            .into_iter()
            .filter(|(flag, _)| !flag.is_empty())
            .filter_map(|(flag, value)| Some([flag.into(), value?]));
        argument_pairs.flatten().chain(self.is_insecure.then(|| insecure_flag.into())).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SocksProxy(pub Address);

/// Omits the input, which may contain a password.
#[derive(Debug, thiserror::Error)]
#[error("expected HOST:PORT of a SOCKS5 proxy without a password")]
pub struct InvalidProxyError;

impl FromStr for SocksProxy {
    type Err = InvalidProxyError;

    fn from_str(text: &str) -> Result<Self, InvalidProxyError> {
        let host_port = text.trim_start_matches("socks5h://").trim_start_matches("socks5://").trim_end_matches('/');
        let address: Result<_, InvalidAddressError> =
            host_port.parse().map_or_else(|_| host_port.parse(), |port| Address::new("127.0.0.1", port));
        address.map(Self).map_err(|_| InvalidProxyError)
    }
}

impl TryFrom<String> for SocksProxy {
    type Error = InvalidProxyError;

    fn try_from(text: String) -> Result<Self, InvalidProxyError> {
        text.parse()
    }
}

impl From<SocksProxy> for String {
    fn from(proxy: SocksProxy) -> Self {
        proxy.0.into()
    }
}

pub const PASSWORD_ENV: &str = "QUORATE_PASSWORD";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum TokenKind {
    ApiKey,
    Bearer,
}

impl TokenKind {
    pub fn get_auth_scheme(self) -> &'static str {
        match self {
            Self::ApiKey => "ApiKey",
            Self::Bearer => "Bearer",
        }
    }
}
