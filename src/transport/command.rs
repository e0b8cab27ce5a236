//! Runs a local program and captures its output.

use crate::{
    model::request::{FailureStage, RequestOutcome},
    util::redact,
};
use process_wrap::tokio::{CommandWrap, ProcessSession};
use rustix::process::{Pid, Signal, kill_process_group};
use std::{io, process::Stdio, time::Duration};

pub const MAX_OUTPUT_BYTES: u64 = 32 << 20;
/// The exit code reported for a program that a signal terminated.
const SIGNAL_EXIT_CODE: u16 = 128;

/// Without `BatchMode`, ssh tries empty passwords, which can lock an account. The others bound the wait
/// for a host that is unreachable, or becomes so, to 10 s and 60 s.
const SSH_OPTIONS: [&str; 4] =
    ["BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=15", "ServerAliveCountMax=4"];

/// Kills the child's process group when `timeout` expires. Dropping the future leaves the child running.
pub async fn run_command(argv: &[String], timeout: Duration) -> RequestOutcome {
    let Some((program, arguments)) = argv.split_first() else {
        return RequestOutcome::new_failure(FailureStage::Local, "the command is empty");
    };
    let to_failure = |error| RequestOutcome::new_failure(FailureStage::Local, format!("cannot run {program}: {error}"));
    run_child_process(program, arguments, timeout).await.unwrap_or_else(to_failure)
}

async fn run_child_process(program: &str, arguments: &[String], timeout: Duration) -> io::Result<RequestOutcome> {
    // Use a file, not a pipe: a server that the command starts would keep a pipe open indefinitely.
    let output_file = tempfile::tempfile()?;
    let mut command = tokio::process::Command::new(program);
    if std::path::Path::new(program).ends_with("ssh") {
        command.args(SSH_OPTIONS.iter().flat_map(|option| ["-o", option]));
    }
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(output_file.try_clone()?)
        .stderr(output_file.try_clone()?)
        // A password prompt would block unseen behind the TUI; these variables make ssh fail instead.
        .env("SSH_ASKPASS_REQUIRE", "force")
        .env("SSH_ASKPASS", "false");
    // In a new session the child cannot prompt and survives Ctrl-C, which could otherwise interrupt a data move.
    let mut child = CommandWrap::from(command).wrap(ProcessSession).spawn()?;
    let Ok(exit_status) = tokio::time::timeout(timeout, child.inner_mut().wait()).await else {
        // The child leads its own session and is not reaped yet, so its pid is still its group's id.
        if let Some(process_group) = child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
            // This fails only for a group that has exited or belongs to another user.
            let _ = kill_process_group(process_group, Signal::KILL);
        }
        return Ok(RequestOutcome::new_failure(
            FailureStage::Timeout,
            format!("timed out after {:.1} s", timeout.as_secs_f32()),
        ));
    };
    let status = exit_status?.code().and_then(|code| u16::try_from(code).ok()).unwrap_or(SIGNAL_EXIT_CODE);
    let read_output =
        move || io::Result::Ok(redact::mask_free_text(&String::from_utf8_lossy(&read_prefix(&output_file)?)));
    let body = tokio::task::spawn_blocking(read_output).await??.into();
    Ok(RequestOutcome::Response { status, body })
}

fn read_prefix(file: &std::fs::File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_OUTPUT_BYTES) as usize];
    std::os::unix::fs::FileExt::read_exact_at(file, &mut bytes, 0)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn passes_timeouts_to_ssh_only() {
        let directory = tempfile::tempdir().unwrap();
        let ssh_arguments =
            "-o BatchMode=yes -o ConnectTimeout=10 -o ServerAliveInterval=15 -o ServerAliveCountMax=4 host";
        for (name, expected) in [("ssh", ssh_arguments), ("docker", "host")] {
            let program = directory.path().join(name);
            std::os::unix::fs::symlink("/bin/echo", &program).unwrap();
            let outcome = run_command(&[program.display().to_string(), "host".into()], Duration::from_secs(60)).await;
            let RequestOutcome::Response { body, .. } = outcome else { panic!("{name} did not run: {outcome:?}") };
            assert_eq!(body.trim_end(), expected);
        }
    }
}
