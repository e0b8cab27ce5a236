//! Tests local faults (disk, signals, resource limits, clock) and misbehaving nodes.

use crate::{
    mock::{MockNode, MockPort, create_hosts, start_three_nodes},
    screen::{spawn_quorate, start_split_cluster},
    support::{CommandOutput, QUORATE, create_temp_directory, join_path, run_command, run_quorate, terminal::Terminal},
};
use futures_util::future::BoxFuture;
use itertools::Itertools;
use quorate::{
    app::{
        connection::ClusterConnection,
        session::{IncidentSession, SessionDriver, SessionOptions},
    },
    engine::{incident::UserCommand, runbook::Runbook},
    model::request::{RequestOutcome, TransportRequest, UtcTime},
    transport::{LiveTransport, Transport},
};
use std::{
    fs,
    io::{Read, Write},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicUsize, Ordering},
    },
    time::Duration,
};

fn run_with_ulimit(ulimit_option: &str, arguments: &[&str]) -> CommandOutput {
    run_command(
        Command::new("sh")
            .args([
                "-c",
                &format!("trap '' XFSZ; ulimit {ulimit_option}; TOKIO_WORKER_THREADS=2 exec \"$0\" \"$@\""),
                QUORATE,
            ])
            .args(crate::support::add_default_timeout(arguments)),
    )
}

#[test]
fn reports_full_disk_keeps_polling_and_preserves_notes() {
    let (temp_directory, ports) = (create_temp_directory(), start_split_cluster());
    let bundle_path = join_path(&temp_directory, "bundle");
    let mut terminal = Terminal::spawn_process(
        &["sh", "-c", "trap '' XFSZ; exec \"$0\" \"$@\"", QUORATE, "run", &ports[0].get_url(), "--dir", &bundle_path],
        &[],
    );
    terminal.wait_for_text("enter continue");
    let pid = rustix::process::Pid::from_raw(terminal.get_pid().cast_signed());
    let set_file_size_limit = |soft_limit| {
        rustix::process::prlimit(
            pid,
            rustix::process::Resource::Fsize,
            rustix::process::Rlimit { current: soft_limit, maximum: None },
        )
        .unwrap()
    };
    set_file_size_limit(Some(fs::metadata(format!("{bundle_path}/journal.jsonl")).unwrap().len() + 20));
    terminal.send_keys("nkeep this\r");
    terminal.wait_for_text("Not recorded").wait_for_text("Nothing is being recorded").wait_for_text("SPLIT BRAIN");
    set_file_size_limit(None);
    terminal.send_keys("\r");
    terminal.wait_for_text("Noted.");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);
    run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");

    run_with_ulimit("-f 1", &["export", &bundle_path, "-o", &join_path(&temp_directory, "case.tar.gz")])
        .expect_output(74, "cannot write");
    assert_eq!(fs::read_dir(&temp_directory).unwrap().count(), 1);
}

#[test]
fn shows_verdict_when_directory_is_unwritable() {
    let ports = start_split_cluster();
    let mut terminal = spawn_quorate(&["run", &ports[0].get_url(), "--dir", "/sys/quorate"]);
    assert!(terminal.wait_for_text("none of this was recorded").read_raw_output().contains("SPLIT BRAIN"));
    assert_ne!(terminal.wait_for_exit(), 0);
}

#[test]
fn completes_action_exactly_once_after_sighup_or_ctrl_c() {
    for is_sighup in [true, false] {
        let (temp_directory, ports) = (create_temp_directory(), start_split_cluster());
        let (bundle_path, cluster_path, run_log_path) = (
            join_path(&temp_directory, "bundle"),
            join_path(&temp_directory, "quorate.toml"),
            join_path(&temp_directory, "runs"),
        );
        // A read from /dev/tty must fail instead of blocking.
        let script = format!(
            "read x < /dev/tty; echo begun >> {run_log_path}; until [ -e {run_log_path}.go ]; do sleep 0.1; done; echo ended >> {run_log_path}"
        );
        fs::write(&cluster_path, format!("[commands]\nkeep-logs = {{ local = 'timeout 60 sh -c \"{script}\"' }}\n[[nodes]]\nname = 'a'\nurl = '{}'", ports[0].get_url())).unwrap();
        let mut terminal = spawn_quorate(&["run", "--cluster", &cluster_path, "--dir", &bundle_path, "--execute"]);
        terminal.follow_runbook("to run it", |_, _| unreachable!());
        let confirmation_text = terminal
            .wait_until("the prompt", |screen| Some(screen.split_once("Type ")?.1.split_once(" to run")?.0.to_owned()));
        terminal.send_keys(&format!("{confirmation_text}\r"));
        terminal.wait_until("the command to start", |_| fs::metadata(&run_log_path).ok());
        if is_sighup {
            terminal.send_signal("HUP");
        } else {
            terminal.send_keys("\x03");
            terminal.wait_for_text("Something is still running");
            terminal.send_keys("\x03");
        }
        assert_eq!(terminal.wait_for_exit(), 0);
        fs::write(format!("{run_log_path}.go"), "").unwrap();
        let terminal = spawn_quorate(&["resume", &bundle_path, "--execute"]);
        terminal.wait_for_text("Its outcome was not seen").wait_until("the command to finish", |_| {
            fs::read_to_string(&run_log_path).ok().filter(|text| text == "begun\nended\n")
        });
    }
}

#[test]
fn reports_no_wrong_verdict_under_open_file_limit() {
    let ports = start_split_cluster();
    let outputs = (6..40)
        .step_by(2)
        .map(|file_limit| run_with_ulimit(&format!("-n {file_limit}"), &["diagnose", &ports[0].get_url()]))
        .collect_vec();
    for CommandOutput { exit_code, stdout, stderr } in &outputs {
        assert!(
            *exit_code == 2 || *exit_code > 2 && format!("{stdout}{stderr}").contains(" files"),
            "{exit_code}\n{stdout}{stderr}"
        );
        assert!(
            !stderr.contains("panicked") && (*exit_code != 2 || stdout.contains("SPLIT BRAIN")),
            "{stdout}{stderr}"
        );
    }
    assert!(outputs.iter().any(|output| output.exit_code == 2));
}

struct ClockJumpTransport(LiveTransport, Arc<AtomicI64>);

impl Transport for ClockJumpTransport {
    fn send_request(&self, request: TransportRequest, timeout: Duration) -> BoxFuture<'static, RequestOutcome> {
        self.0.send_request(request, timeout)
    }

    fn get_current_time(&self) -> UtcTime {
        self.0.get_current_time() + chrono::Duration::hours(self.1.load(Ordering::Relaxed))
    }

    fn sleep_for(&self, _: Duration) -> BoxFuture<'static, ()> {
        self.0.sleep_for(Duration::from_millis(1))
    }
}

#[tokio::test]
async fn preserves_verdict_and_bundle_across_clock_jumps() {
    let (temp_directory, ports, offset_hours) =
        (create_temp_directory(), start_split_cluster(), Arc::new(AtomicI64::new(0)));
    let (bundle_path, system) = (join_path(&temp_directory, "bundle"), quorate::systems::list_adapters()[0]);
    let targets = quorate::app::target::parse_targets(&[ports[0].get_url()]).unwrap().endpoints;
    let connection = ClusterConnection {
        transport: Arc::new(ClockJumpTransport(LiveTransport::new(Default::default()), offset_hours.clone())),
        ..ClusterConnection::from_replay_time(UtcTime::default())
    };
    let options = SessionOptions {
        targets,
        cluster_file_path: None,
        poll_timeout: Duration::from_secs(20),
        drill_metadata: None,
    };
    let mut driver = SessionDriver::new(
        IncidentSession::create_incident(
            bundle_path.as_ref(),
            options,
            Runbook::load_built_in_runbook(system).unwrap(),
            Default::default(),
            connection,
        )
        .unwrap(),
    );
    for jump_hours in [0, -9000, 9000, -1] {
        offset_hours.store(jump_hours, Ordering::Relaxed);
        for _ in 0..5 {
            driver.process_next_result().await;
        }
        driver.handle_command(&UserCommand::Note(format!("after {jump_hours}"))).unwrap();
        assert_eq!(
            (
                driver.session.get_diagnosis().unwrap().verdict.as_str(),
                &driver.session.current_job.as_ref().unwrap().title[..]
            ),
            ("split-brain", "Start here")
        );
    }
    drop(driver);
    run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");
    run_quorate(&["report", &bundle_path, "-o", &join_path(&temp_directory, "r.md")]).expect_output(0, "Wrote");
    assert_eq!(fs::read_to_string(join_path(&temp_directory, "r.md")).unwrap().matches("| note | after").count(), 4);
}

/// Starts a server whose response body repeats `chunk` every `interval`, for at most 30 seconds.
fn start_streaming_server(chunk: Vec<u8>, interval: Duration) -> MockPort {
    let port = MockPort::new();
    let listener = port.listener.try_clone().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (chunk, started_at) = (chunk.clone(), std::time::Instant::now());
            std::thread::spawn(move || {
                let mut write_result =
                    stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n"));
                while write_result.is_ok() && started_at.elapsed().as_secs() < 30 {
                    std::thread::sleep(interval);
                    write_result = stream.write_all(&chunk);
                }
            });
        }
    });
    port
}

#[test]
fn rejects_slow_or_unbounded_response_under_memory_limit() {
    let (slow_port, unbounded_response_ports) = (
        start_streaming_server(b" ".into(), Duration::from_millis(50)),
        [(); 4].map(|()| start_streaming_server(vec![b'['; 1 << 20], Duration::ZERO)),
    );
    for scheme in ["http", "etcd", "zk"] {
        let format_targets = |ports: &[MockPort]| {
            ports.iter().map(|port| port.get_url().replace("http", scheme)).join(",")
                + if scheme == "zk" { "?admin=off" } else { "" }
        };
        run_quorate(&["diagnose", "--timeout", "500ms", &format_targets(std::slice::from_ref(&slow_port))])
            .expect_output(3, "no response in 0.");
        run_with_ulimit("-d 600000", &["diagnose", "--timeout", "25s", &format_targets(&unbounded_response_ports)])
            .expect_output(3, "the response exceeds");
    }
}

#[test]
fn reports_unknown_on_deep_nesting_unstable_id_or_huge_member_list() {
    let nested_json_port = MockPort::new();
    nested_json_port.serve_http(|_| {
        (200, format!(r#"{{"nodes":{{"a":{{"settings":{}1{}}}}}}}"#, r#"{"a":"#.repeat(200_000), "}".repeat(200_000)))
    });
    run_quorate(&["diagnose", "--timeout", "20s", &nested_json_port.get_url()])
        .expect_output(3, "No node returned its view");

    let ((ports, [peer]), reply_count) = (create_hosts(["a"]), AtomicUsize::new(0));
    ports[0].serve_http(move |path| {
        let peer =
            crate::mock::MockPeer { id: format!("id-{}", reply_count.fetch_add(1, Ordering::Relaxed)), ..peer.clone() };
        MockNode::new("8.19.3", &peer, &[&peer]).handle_request(path)
    });
    run_quorate(&["diagnose", &ports[0].get_url()]).expect_output(3, "more than one node responds");

    let (ports, [peer]) = create_hosts(["a"]);
    let oversized_response = format!(
        r#"{{"cluster_name":"shop","nodes":{{{}}}}}"#,
        (0..1_000_000).map(|id| format!(r#""{id}":{{}}"#)).join(",")
    );
    ports[0].serve_http(move |path| {
        if path.starts_with("/_cluster/state/nodes") {
            (200, oversized_response.clone())
        } else {
            MockNode::new("8.19.3", &peer, &[&peer]).handle_request(path)
        }
    });
    run_with_ulimit("-d 600000", &["diagnose", "--timeout", "20s", &ports[0].get_url()])
        .expect_output(3, "list more than 5000 members");
}

#[test]
fn wraps_russian_and_japanese_notes_without_loss() {
    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| ()));
    let mut terminal = spawn_quorate(&["run", &ports[0].get_url(), "--dir", &join_path(&temp_directory, "bundle")]);
    terminal.wait_for_text("enter continue");
    let notes = ["ノードを再起動しました".repeat(9), "узел перезапущен ".repeat(9)];
    terminal.send_keys(&format!("n{}\rn{}\r5", notes[0], notes[1]));
    terminal.wait_until("both notes", |screen| {
        let non_ascii_letters: String = screen.chars().filter(|c| c.is_alphabetic() && !c.is_ascii()).collect();
        (non_ascii_letters == notes.concat().replace(' ', "")).then_some(())
    });
}
