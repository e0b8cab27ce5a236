//! Creates and verifies SSH signatures through `ssh-keygen`, so that SSH agents and hardware keys work.

use crate::util::text::{read_user_file, truncate_line};
use anyhow::{Context, bail};
use std::{
    ffi::OsStr,
    io::{Seek, Write},
    path::Path,
    process::Command,
};
use tempfile::NamedTempFile;

const SIGNATURE_NAMESPACE: &str = "quorate";

/// A bag's signature, and the signed tag manifest.
pub struct SshSignature {
    pub(super) armored_signature: Vec<u8>,
    pub(super) message: Vec<u8>,
}

/// The truncated stderr of a failed `ssh-keygen`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SshKeygenError(String);

#[derive(Debug, thiserror::Error)]
pub enum SignatureError {
    #[error("the signing key is not among the allowed signers")]
    UnknownSigner,
    #[error("the signature is invalid ({0})")]
    Invalid(SshKeygenError),
}

fn write_temp_file(bytes: &[u8]) -> std::io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

/// Runs `ssh-keygen -Y operation`. The inner result is its stdout on success.
fn run_ssh_keygen(
    operation: &str,
    options: &[(&str, &OsStr)],
    input: &[u8],
) -> anyhow::Result<Result<String, SshKeygenError>> {
    let mut command = Command::new("ssh-keygen");
    command.args(["-Y", operation]).args(options.iter().flat_map(|(name, value)| [name.as_ref(), *value]));
    let output = command
        .stdin(write_temp_file(input)?.into_file())
        .output()
        .context("signatures need ssh-keygen, from OpenSSH 8.2 or later")?;
    let decode_output = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ok(if output.status.success() {
        Ok(decode_output(&output.stdout))
    } else {
        Err(SshKeygenError(truncate_line(&decode_output(&output.stderr), 200)))
    })
}

pub fn sign_message(key_path: &Path, message: &[u8]) -> anyhow::Result<String> {
    match run_ssh_keygen("sign", &[("-f", key_path.as_ref()), ("-n", SIGNATURE_NAMESPACE.as_ref())], message)? {
        Ok(signature) => Ok(signature),
        Err(reason) => bail!("cannot sign with {}: {reason}", key_path.display()),
    }
}

impl SshSignature {
    /// The inner result is the signer's principal in `allowed_signers`, or the reason why verification failed.
    pub fn verify_signer(&self, allowed_signers: &Path) -> anyhow::Result<Result<String, SignatureError>> {
        let (allowed_signers, signature) =
            (write_temp_file(read_user_file(allowed_signers)?.as_bytes())?, write_temp_file(&self.armored_signature)?);
        let file_options = [("-f", allowed_signers.path().as_os_str()), ("-s", signature.path().as_os_str())];
        let Ok(principals) = run_ssh_keygen("find-principals", &file_options, b"")? else {
            return Ok(Err(SignatureError::UnknownSigner));
        };
        let signer = principals.lines().next().unwrap_or_default();
        let result = run_ssh_keygen(
            "verify",
            &[file_options[0], file_options[1], ("-n", SIGNATURE_NAMESPACE.as_ref()), ("-I", signer.as_ref())],
            &self.message,
        )?;
        Ok(result.map(|_| signer.into()).map_err(SignatureError::Invalid))
    }
}
