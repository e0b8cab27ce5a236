//! A private CA and its certificates, as PEM files.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose::*, IsCa, Issuer, KeyPair, date_time_ymd,
};
use std::{fs, os::unix::fs::PermissionsExt};

/// A directory with `ca.pem`, NAME.pem, NAME.key and NAME-with-key.pem. NAME is node, client, expired or misnamed.
pub struct TestPki(tempfile::TempDir);

fn build_parameters(common_name: &str, hosts: Vec<String>) -> CertificateParams {
    let mut parameters = CertificateParams::new(hosts).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters
}

impl TestPki {
    pub fn new(common_name: &str) -> Self {
        let pki = Self(tempfile::tempdir().unwrap());
        fs::set_permissions(&pki.0, fs::Permissions::from_mode(0o755)).unwrap();
        let (mut ca_parameters, key) = (build_parameters(common_name, Vec::new()), KeyPair::generate().unwrap());
        ca_parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        fs::write(pki.get_path("ca.pem"), ca_parameters.self_signed(&key).unwrap().pem()).unwrap();
        let (issuer, hosts) = (Issuer::new(ca_parameters, key), || {
            (1..=6).map(|node_number| format!("127.77.0.{node_number}")).collect()
        });
        for (file_name, common_name, hosts) in [
            ("node", "node", hosts()),
            ("client", "operator", vec![]),
            ("expired", "node", hosts()),
            ("misnamed", "node", vec!["elsewhere.test".into()]),
        ] {
            let (mut leaf_parameters, key) = (build_parameters(common_name, hosts), KeyPair::generate().unwrap());
            (leaf_parameters.extended_key_usages, leaf_parameters.use_authority_key_identifier_extension) =
                (vec![ServerAuth, ClientAuth], true);
            if file_name == "expired" {
                leaf_parameters.not_after = date_time_ymd(2020, 1, 1);
            }
            let (certificate, key) = (leaf_parameters.signed_by(&key, &issuer).unwrap().pem(), key.serialize_pem());
            for (suffix, text) in
                [("-with-key.pem", format!("{certificate}{key}")), (".pem", certificate), (".key", key)]
            {
                fs::write(pki.get_path(&format!("{file_name}{suffix}")), text).unwrap();
            }
        }
        pki
    }

    pub fn get_path(&self, file_name: &str) -> String {
        crate::support::join_path(&self.0, file_name)
    }

    pub fn build_tls_options(&self, certificate_name: &str) -> Vec<String> {
        let files = [
            ("--ca", "ca.pem".into()),
            ("--cert", format!("{certificate_name}.pem")),
            ("--key", format!("{certificate_name}.key")),
        ];
        files.into_iter().flat_map(|(option, file_name)| [option.into(), self.get_path(&file_name)]).collect()
    }
}
