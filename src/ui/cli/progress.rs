//! A progress bar for record operations.

use crate::salvage::ReadProgress;
use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

/// Awaits `task`, and displays `progress` while stderr is a terminal.
pub async fn run_with_progress_bar<T>(progress: &ReadProgress, task: impl Future<Output = T>) -> T {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {elapsed}").unwrap_or_else(|_| ProgressStyle::default_bar());
    let progress_bar = ProgressBar::new(1).with_style(style);
    let update_loop = async {
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let (_, completed_count, total_count) = progress.get_status();
            progress_bar.set_length(total_count.max(completed_count).max(1));
            progress_bar.set_position(completed_count);
            progress_bar.set_message(progress.format_status());
        }
    };
    let outcome = tokio::select! { outcome = task => outcome, unreachable_value = update_loop => unreachable_value };
    progress_bar.finish_and_clear();
    outcome
}
