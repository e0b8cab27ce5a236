//! Benchmarks that need no real server. `cargo bench -- NAME...` runs only the named ones.

mod archive;
mod long_session;
mod mock_cluster;
mod screen;

use itertools::Itertools;
use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    time::Instant,
};

const QUORATE: &str = env!("CARGO_BIN_EXE_quorate");

fn print_row(workload: &str, result_text: String) {
    println!("| {workload} | {result_text} |");
}

struct CommandMeasurement {
    elapsed_seconds: f64,
    peak_megabytes: u64,
    stdout_text: String,
}

/// Runs `setup_command` and `command` `run_count` times. Returns the median time and peak memory of `command`.
fn measure_command(run_count: usize, setup_command: &str, command: &str) -> CommandMeasurement {
    let measure_run = |_| {
        assert!(Command::new("sh").args(["-c", setup_command]).status().unwrap().success());
        let started_at = Instant::now();
        let output = Command::new("/usr/bin/time").args(["-qf", "%M", "sh", "-c", command]).output().unwrap();
        let (elapsed_seconds, stderr) = (started_at.elapsed().as_secs_f64(), String::from_utf8(output.stderr).unwrap());
        assert!(output.status.code().is_some_and(|exit_code| exit_code <= 3), "{stderr}");
        let peak_kilobytes: u64 = stderr.lines().last().unwrap().parse().unwrap();
        CommandMeasurement {
            elapsed_seconds,
            peak_megabytes: peak_kilobytes / 1024,
            stdout_text: String::from_utf8(output.stdout).unwrap(),
        }
    };
    let mut measurements =
        (0..run_count).map(measure_run).sorted_by(|a, b| a.elapsed_seconds.total_cmp(&b.elapsed_seconds)).collect_vec();
    CommandMeasurement {
        peak_megabytes: measurements.iter().map(|measurement| measurement.peak_megabytes).max().unwrap(),
        ..measurements.swap_remove(run_count / 2)
    }
}

/// A child process that serves a mock cluster.
struct MockServerProcess(Child);

impl MockServerProcess {
    fn new(node_count: usize, cluster_state: &str) -> Self {
        let mut server_command = Command::new(std::env::current_exe().unwrap());
        let mut child = server_command
            .args(["serve", &node_count.to_string(), cluster_state])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "ready");
        Self(child)
    }
}

impl Drop for MockServerProcess {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Returns the cumulative byte count of the loopback interface.
fn read_loopback_bytes() -> f64 {
    std::fs::read_to_string("/sys/class/net/lo/statistics/rx_bytes").unwrap().trim().parse().unwrap()
}

fn measure_large_clusters() {
    let [small_metrics, large_metrics] = [100, 1000].map(|node_count| {
        let (_server, urls, initial_bytes) =
            (MockServerProcess::new(node_count, "split"), mock_cluster::list_urls(node_count), read_loopback_bytes());
        let measurement = measure_command(5, "", &format!("{QUORATE} diagnose {} {}", urls[0], urls[node_count - 1]));
        assert!(
            measurement.stdout_text.contains("SPLIT BRAIN") && !measurement.stdout_text.contains("timed out"),
            "{}",
            measurement.stdout_text
        );
        let metrics = [
            measurement.elapsed_seconds,
            measurement.peak_megabytes as f64,
            (read_loopback_bytes() - initial_bytes) / 5e6,
        ];
        print_row(
            &format!("`diagnose`, {node_count} nodes and {} shards, split in two", node_count * 50),
            format!("{:.2} s, {} MB, {:.1} MB on the wire", metrics[0], metrics[1], metrics[2]),
        );
        metrics
    });
    print_row(
        "The same, large against small",
        [0, 1, 2].map(|index| format!("{:.1} times", large_metrics[index] / small_metrics[index])).join(", "),
    );
}

fn measure_unresponsive_nodes() {
    let measure_time = |node_count| {
        let _server = MockServerProcess::new(node_count, "hung");
        format!(
            "{:.2} s",
            measure_command(3, "", &format!("{QUORATE} diagnose {}", mock_cluster::list_urls(node_count).join(" ")))
                .elapsed_seconds
        )
    };
    print_row(
        "`diagnose`, 4, 100 and 1000 unresponsive nodes, with a deadline of 2 s",
        [4, 100, 1000].map(measure_time).join(", "),
    );
}

fn main() {
    let arguments = std::env::args().skip(1).filter(|argument| argument != "--bench").collect_vec();
    if let ["serve", node_count, cluster_state] = arguments.iter().map(String::as_str).collect_vec()[..] {
        let file_limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: file_limit.maximum, ..file_limit },
        )
        .unwrap();
        return build_runtime().block_on(mock_cluster::serve_cluster(node_count.parse().unwrap(), cluster_state));
    }
    println!("| Work | Result |\n|---|---|");
    let benchmarks: [(&str, fn()); 6] = [
        ("large", measure_large_clusters),
        ("silent", measure_unresponsive_nodes),
        ("keys", screen::measure_input_latency),
        ("idle", screen::measure_idle_cpu),
        ("day", long_session::measure_day_of_polling),
        ("archive", archive::measure_large_archive),
    ];
    for (benchmark_name, run_benchmark) in benchmarks {
        if arguments.is_empty() || arguments.iter().any(|selected_name| selected_name == benchmark_name) {
            run_benchmark();
        }
    }
}

fn build_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
