//! Tests event and timestamp parsing on log lines of each version, modelled on the servers' source code.

use crate::{
    evidence::run_shell,
    mock::start_three_nodes,
    recordings::get_fixture_path,
    support::{create_temp_directory, join_path, run_quorate},
};
use quorate::{
    app::session::RecordedIncident,
    engine::logs::{LogScanner, NodeAliasIndex},
};
use std::fs;

/// Parses `line` as the log of the first node of `system`, and returns a description of each event.
fn parse_log_events(system: &str, line: &str) -> Vec<String> {
    let recording = RecordedIncident::from_path(get_fixture_path(system, "healthy").as_ref()).unwrap();
    let diagnosis = recording.replay_poll(&recording.list_observations().next().unwrap().1.capture).unwrap().diagnosis;
    let (log_parser, time_zone) = (recording.system.log_parser, "UTC".parse().unwrap());
    let alias_index = NodeAliasIndex::new(log_parser, &diagnosis);
    let mut scanner = LogScanner::new(log_parser, &alias_index, &diagnosis.nodes[0].address, Some(&time_zone)).unwrap();
    let line = line.replace("ID2", &diagnosis.nodes[1].profile.id.as_ref().unwrap().0);
    line.lines().filter(|line| log_parser.should_store_line(line)).for_each(|line| scanner.scan_line(line));
    let describe_event = |event: &quorate::model::log::LogEvent| {
        assert_eq!(event.timestamp.to_rfc3339(), "2027-01-02T03:04:05.678+00:00");
        event
            .kind
            .describe_event("it", event.peers.first().map(|peer| peer.address.format_host().replace("127.77.0.", "")))
    };
    scanner.into_log().events.iter().map(describe_event).collect()
}

#[test]
fn extracts_events_from_every_log_format() {
    let format_es_line = |text| format!("[2027-01-02T03:04:05,678][INFO ][o.e.c.Logger] [node-1] {text}");
    let format_zk_line = |text| format!("2027-01-02 03:04:05,678 [myid:1] - INFO  [QuorumPeer@1] - {text}");
    let cases = [
        ("opensearch", "[2027-01-02 03:04:05,678][INFO ][cluster.service] [node-1] new_master {node-1}{x}{127.77.0.1}".into(), "it became leader"),
        ("opensearch", format_es_line("detected_master {node-2}{x}{127.77.0.2:9300}, reason: apply"), "it followed 2"),
        ("opensearch", format_es_line("master_left [{node-2}{x}], reason [failed to ping]"), "it lost contact with 2"),
        ("opensearch", format_es_line("zen-disco-node-failed({node-3}{x}), reason(timeout)"), "it saw 3 leave"),
        ("opensearch", format_es_line("received cluster state from [x] which is also master but with an older cluster_state"), "it detected another leader"),
        ("opensearch", format_es_line("[gc][young][91][7] duration [41.2s], collections [1]"), "it was paused, or very slow"),
        ("opensearch", format_es_line("[3] consecutive checks of the master node [{node-2}{x}] were unsuccessful ([0] rejected, [3] timed out), restarting discovery"), "it lost contact with 2"),
        ("opensearch", format_es_line("master node changed {previous [{node-2}{x}{[::1]:9300}], current []}, term: 2"), "it had no leader"),
        ("opensearch", format_es_line("master node changed {previous [{node-2}{x}{[::1]:9300}], current [{node-3}{y}]}"), "it followed 3"),
        ("opensearch", format_es_line("elected-as-master ([1] nodes joined), delta: master node changed {previous [], current [{node-1}{x}]}"), ""),
        ("opensearch", r#"{"type": "server", "timestamp": "2027-01-02T05:04:05,678+02:00", "message": "master node changed {previous [], current [{node-1}{x}]}, term: 2"}"#.into(), "it became leader"),
        ("opensearch", r#"{"@timestamp":"2027-01-02T03:04:05.678Z", "log.level": "INFO", "message":"node-left: [{node-2}{x}] with reason [disconnected]"}"#.into(), "it saw 2 leave"),
        ("opensearch", r#"{"@timestamp":"2027-01-02T03:04:05.678Z", "message":"This node previously joined a cluster with UUID [a]"}"#.into(), "it logged a refused join"),
        ("zookeeper", format_zk_line("Cannot open channel to 3 at election address /127.77.0.3:3888"), "it lost contact with 3"),
        ("zookeeper", format_zk_line("******* GOODBYE /127.77.0.3:41234 ********"), "it saw 3 leave"),
        ("zookeeper", format_zk_line("******* GOODBYE sid:3 /127.77.0.3:41234 ********"), "it saw 3 leave"),
        ("zookeeper", format_zk_line("LOOKING"), "it had no leader"),
        ("zookeeper", format_zk_line("Leaders epoch, 2 is less than accepted epoch, 3"), "it logged a refused join"),
        ("zookeeper", format_zk_line("Truncating log to get in sync with the leader 0x200000008"), "it rolled back writes"),
        ("mongodb", "2027-01-01T22:04:05.678-0500 I  REPL     [replexec-1] Member 127.77.0.2:27017 is now in state RS_DOWN - timed out".into(), "it lost contact with 2"),
        ("mongodb", "2027-01-02T03:04:05.678+0000 I  REPL     [replexec-1] transition to SECONDARY from PRIMARY".into(), "it stepped down"),
        ("mongodb", r#"{"t":{"$date":"2027-01-02T03:04:05.678+00:00"},"c":"ROLLBACK","id":21607,"msg":"Rollback common point"}"#.into(), "it rolled back writes"),
        ("mongodb", r#"{"t":{"$date":"2027-01-02T03:04:05.678+00:00"},"c":"COMMAND","msg":"Slow query","attr":{"q":"MongoDB starting"}}"#.into(), ""),
        ("etcd", "2027-01-02 03:04:05.678000 I | rafthttp: peer ID2 became inactive (message send to peer failed)".into(), "it lost contact with 2"),
        ("etcd", r#"{"ts":"2027-01-02T03:04:05.678Z","msg":"raft.node: 1 elected leader ID2 at term 3"}"#.into(), "it followed 2"),
    ];
    for (system, line, expected) in cases {
        assert_eq!(parse_log_events(system, &line).join("; "), expected, "{line}");
    }
}

#[test]
fn requires_explicit_time_zone_for_any_file_encoding() {
    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| ()));
    let bundle_path = join_path(&temp_directory, "bundle");
    run_quorate(&["collect", &ports[0].get_url(), "--dir", &bundle_path]).expect_output(0, "No log was collected");
    let log_text = "\u{feff}[2020-07-01T14:00:00,000][INFO ][o.e.c.c.Coordinator] [b] master node [{a}{x}] failed, restarting discovery\r\n";
    fs::write(join_path(&temp_directory, "server.log"), log_text).unwrap();
    run_shell(&join_path(&temp_directory, ""), "gzip server.log; head -c 40 server.log.gz > cut.log.gz");
    let attach_log = |file_name, options: &[&str]| {
        run_quorate(&[&["attach", &bundle_path, &join_path(&temp_directory, file_name)], options].concat())
    };
    attach_log("server.log.gz", &[]).expect_output(64, "unknown source node");
    attach_log("server.log.gz", &["--node", "b"]).expect_output(64, "Give --zone");
    attach_log("cut.log.gz", &["--node", "b", "--zone", "UTC"]).expect_output(74, "cannot read the whole file");
    attach_log("server.log.gz", &["--node", "b", "--zone", "+02:00"]).expect_output(0, "Kept the log of b");
    run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact");
    run_quorate(&["report", &bundle_path, "-o", &join_path(&temp_directory, "r.md")]).expect_output(0, "Wrote");
    let report = fs::read_to_string(join_path(&temp_directory, "r.md")).unwrap();
    assert!(
        report.contains("At 2020-07-01 12:00:00Z, b lost contact with a") && report.contains("no log from a and c"),
        "{report}"
    );
}

#[test]
fn reports_clock_skew_and_corrects_log_timestamps() {
    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| ()));
    let (bundle_path, cluster_path) =
        (join_path(&temp_directory, "bundle"), join_path(&temp_directory, "quorate.toml"));
    // Simulate a host whose clock is 10 minutes ahead, in UTC+03:00.
    let host_script = "case $3 in date*) echo $(($(date +%s) + 600)).0 +0300;; *log*) echo '[2020-07-01T15:10:00,000][INFO ][n] [a] stopping ...';; esac";
    fs::write(join_path(&temp_directory, "host"), host_script).unwrap();
    let nodes_toml = format!("[[nodes]]\nname = 'a'\nurl = '{}'", ports[0].get_url());
    fs::write(
        &cluster_path,
        format!("exec = 'sh {}'\n[commands]\nlogs = 'print-log'\n{nodes_toml}", join_path(&temp_directory, "host")),
    )
    .unwrap();
    run_quorate(&["collect", "--cluster", &cluster_path, "--dir", &bundle_path])
        .expect_output(0, "ahead of this machine's; its log times are corrected");
    let collected_logs = RecordedIncident::from_path(bundle_path.as_ref()).unwrap().incident.collected_logs;
    let clock_error = collected_logs.events[0].timestamp
        - "2020-07-01T12:00:00Z".parse::<quorate::model::request::UtcTime>().unwrap();
    assert!(clock_error.num_seconds().abs() < 10, "{clock_error}");
}
