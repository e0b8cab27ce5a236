//! Benchmarks the binary in a pseudo-terminal: input latency and idle CPU usage.

use crate::{MockServerProcess, QUORATE, measure_command, mock_cluster, print_row};
use itertools::Itertools;
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};
use std::{
    io::{BufRead, BufReader, Write},
    sync::mpsc::{Receiver, channel},
    thread::sleep,
    time::{Duration, Instant},
};

pub struct TerminalProcess {
    child: Box<dyn Child + Send + Sync>,
    _pty: Box<dyn MasterPty + Send>,
    input_writer: Box<dyn Write + Send>,
    /// The end time and byte count of each frame.
    frame_receiver: Receiver<(Instant, usize)>,
    pub first_frame_latency: Duration,
}

impl TerminalProcess {
    pub fn spawn_process(arguments: impl IntoIterator<Item = String>) -> Self {
        let pty_pair = native_pty_system().openpty(PtySize { rows: 50, cols: 160, ..PtySize::default() }).unwrap();
        let mut command = CommandBuilder::new(QUORATE);
        command.args(arguments);
        command.env("TERM", "xterm-256color");
        let (mut output_reader, (sender, frame_receiver)) =
            (BufReader::new(pty_pair.master.try_clone_reader().unwrap()), channel());
        std::thread::spawn(move || {
            let mut frame_bytes = Vec::new();
            while output_reader.read_until(b'l', &mut frame_bytes).is_ok_and(|byte_count| byte_count > 0) {
                if frame_bytes.ends_with(b"\x1b[?2026l") {
                    let _ = sender.send((Instant::now(), std::mem::take(&mut frame_bytes).len()));
                }
            }
        });
        let (started_at, child) = (Instant::now(), pty_pair.slave.spawn_command(command).unwrap());
        let first_frame_latency = frame_receiver.recv_timeout(Duration::from_secs(60)).unwrap().0 - started_at;
        Self {
            child,
            input_writer: pty_pair.master.take_writer().unwrap(),
            _pty: pty_pair.master,
            frame_receiver,
            first_frame_latency,
        }
    }

    fn start_incident(node_count: usize, temp_directory: &tempfile::TempDir) -> Self {
        let temp_directory = temp_directory.path().join("incident").display().to_string();
        Self::spawn_process(
            ["run".into(), "--dir".into(), temp_directory].into_iter().chain(mock_cluster::list_urls(node_count)),
        )
    }

    /// Returns the time from `key` to the next frame over 150 bytes. Smaller frames only update the clock.
    fn measure_key_latency(&mut self, key: u8) -> Duration {
        self.frame_receiver.try_iter().for_each(drop);
        let pressed_at = Instant::now();
        self.input_writer.write_all(&[key]).unwrap();
        self.frame_receiver
            .iter()
            .find(|(_, frame_size)| *frame_size > 150)
            .unwrap()
            .0
            .saturating_duration_since(pressed_at)
    }

    fn read_cpu_seconds(&self) -> f64 {
        let stat_text = std::fs::read_to_string(format!("/proc/{}/stat", self.child.process_id().unwrap())).unwrap();
        stat_text.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
    }
}

impl Drop for TerminalProcess {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

pub fn measure_input_latency() {
    for cluster_state in ["hung", "split"] {
        let (_server, temp_directory) = (MockServerProcess::new(1000, cluster_state), tempfile::tempdir().unwrap());
        let mut terminal = TerminalProcess::start_incident(1000, &temp_directory);
        let measure_key = |key: &u8| {
            sleep(Duration::from_millis(20));
            terminal.measure_key_latency(*key).as_secs_f64() * 1e3
        };
        let latencies = b"23456781".iter().cycle().take(1000).map(measure_key).sorted_by(f64::total_cmp).collect_vec();
        print_row(
            &format!("Key press to frame, through every view, 1000 nodes, {cluster_state}"),
            format!(
                "median {:.1} ms, 99th percentile {:.1} ms; first frame in {} ms",
                latencies[500],
                latencies[989],
                terminal.first_frame_latency.as_millis()
            ),
        );
    }
}

pub fn measure_idle_cpu() {
    for (cluster_state, expected_verdict) in [("whole", "HEALTHY"), ("split", "SPLIT BRAIN")] {
        let (_server, temp_directory) = (MockServerProcess::new(30, cluster_state), tempfile::tempdir().unwrap());
        let terminal = TerminalProcess::start_incident(30, &temp_directory);
        sleep(Duration::from_secs(5));
        let initial_cpu_seconds = terminal.read_cpu_seconds();
        sleep(Duration::from_secs(30));
        let cpu_seconds = terminal.read_cpu_seconds() - initial_cpu_seconds;
        let output = measure_command(
            1,
            "",
            &format!("{QUORATE} diagnose {}/incident --at last", temp_directory.path().display()),
        )
        .stdout_text;
        assert!(output.starts_with(expected_verdict), "{output}");
        print_row(
            &format!("Watching 30 nodes and 1500 shards, {cluster_state}"),
            format!("{:.1}% of a core", cpu_seconds / 0.3),
        );
    }
}
