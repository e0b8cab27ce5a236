//! Removes temporary files when a non-interactive command is terminated by a signal.

use crate::util::private;
use std::io;
use tokio::signal::unix::{SignalKind, signal};

/// The handlers run on the runtime's worker threads, so they also interrupt a command that blocks the main thread.
/// The exit code is 128 plus the signal number, as a shell reports it.
pub fn install_cleanup_handlers() -> io::Result<()> {
    let ignored_signal_mask = read_ignored_signal_mask().unwrap_or_default();
    for signal_kind in [SignalKind::hangup(), SignalKind::interrupt(), SignalKind::terminate()] {
        let signal_number = signal_kind.as_raw_value();
        // A handler would override the disposition that `nohup` has set.
        if ignored_signal_mask & (1 << (signal_number - 1)) != 0 {
            continue;
        }
        let mut receiver = signal(signal_kind)?;
        tokio::spawn(async move {
            if receiver.recv().await.is_some() {
                private::remove_temp_paths_and_exit(128 + signal_number);
            }
        });
    }
    Ok(())
}

/// Bit N - 1 is set if signal N is ignored. Returns `None` on a system without procfs.
fn read_ignored_signal_mask() -> Option<u128> {
    let process_status = std::fs::read_to_string("/proc/self/status").ok()?;
    u128::from_str_radix(process_status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
}
