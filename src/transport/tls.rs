//! The TLS client configuration for all protocols, and the classification of TLS errors.

use crate::model::{
    connection_options::ConnectionOptions,
    request::{FailureStage, TransportFailure},
};
use anyhow::{Context, ensure};
use itertools::Itertools;
use std::{path::Path, sync::Arc};
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

fn read_pem(path: &Path) -> anyhow::Result<Vec<u8>> {
    Ok(crate::util::text::read_user_file(path)?.into())
}

fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(&read_pem(path)?).try_collect().unwrap_or_default();
    ensure!(!certificates.is_empty(), "{} holds no certificate in PEM form", path.display());
    Ok(certificates)
}

pub fn build_client_config(options: &ConnectionOptions) -> anyhow::Result<ClientConfig> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let builder = match &options.ca_path {
        _ if options.is_insecure => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(InsecureVerifier(provider.signature_verification_algorithms))),
        Some(ca) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(read_certificates(ca)?);
            builder.with_root_certificates(roots)
        }
        None => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(rustls_platform_verifier::Verifier::new(provider)?)),
    };
    let Some(cert) = &options.cert_path else {
        ensure!(options.key_path.is_none(), "a key needs its certificate; give --cert too");
        return Ok(builder.with_no_client_auth());
    };
    let (chain, key_file) = (read_certificates(cert)?, options.key_path.as_ref().unwrap_or(cert));
    let key = PrivateKeyDer::from_pem_slice(&read_pem(key_file)?).ok().with_context(|| {
        format!("{} holds no private key in PEM form, or only an encrypted one; name it with --key", key_file.display())
    })?;
    builder.with_client_auth_cert(chain, key).with_context(|| format!("the key does not match {}", cert.display()))
}

/// Matches on the `error` text, because each library wraps rustls errors in a different type but keeps the text.
pub(super) fn classify_error(error: &str) -> Option<TransportFailure> {
    const KNOWN_CAUSES: [(&[&str], &str); 7] = [
        (
            &["UnknownIssuer", "BadSignature"],
            "its certificate is from a CA that is not trusted here; name the right one with --ca",
        ),
        (
            &["certificate expired", "certificate: Expired"],
            "its certificate has expired; check this machine's clock, and renew it or use --insecure",
        ),
        (&["not valid yet", "NotValidYet"], "its certificate is not valid yet; check this machine's clock"),
        (
            &["not valid for name", "NotValidForName"],
            "its certificate is for another host name; connect by a name in the certificate, with --proxy if needed",
        ),
        (&["CertificateRequired"], "the node requires a client certificate; give --cert and --key"),
        (
            &["received fatal alert"],
            "the node rejected the handshake, probably for the client certificate; check --cert, its CA and its dates",
        ),
        (&["corrupt message"], "this port does not use TLS; check the port, or omit https and the TLS options"),
    ];
    let known_cause = KNOWN_CAUSES.iter().find(|(patterns, _)| patterns.iter().any(|pattern| error.contains(pattern)));
    let extract_detail =
        || error.find("invalid peer certificate").map(|index| crate::util::text::truncate_line(&error[index..], 120));
    Some(TransportFailure::new(
        FailureStage::Tls,
        known_cause.map(|(_, known_cause)| (*known_cause).into()).or_else(extract_detail)?,
    ))
}

#[derive(Debug)]
struct InsecureVerifier(WebPkiSupportedAlgorithms);

type TlsResult<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for InsecureVerifier {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        verify_tls12_signature(message, cert, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        verify_tls13_signature(message, cert, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
