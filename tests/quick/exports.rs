//! Tests exports and reports: secret redaction, escaping, anonymization, and the merging of two sides' archives.

use crate::{
    evidence::run_shell,
    mock::{MockNode, MockPort, create_hosts, start_three_nodes},
    recordings::{get_fixture_path, get_opensearch_fixture},
    screen::spawn_quorate,
    support::{QUORATE, create_temp_directory, join_path, run_command, run_quorate, states, terminal::Terminal},
};
use itertools::Itertools;
use serde_json::{Value, json};
use std::{
    fs,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

const INJECTION_PAYLOAD: &str = "<script>alert(1)</script>\x1b]0;owned\x07$(reboot)|[a](b)";

/// Extracts the archives in `directory`, and returns the concatenated content of all its files.
fn read_all_files(directory: &str) -> String {
    run_shell(directory, "for archive in *.tar.gz; do tar xzf $archive; done");
    let files = walkdir::WalkDir::new(directory).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.map(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned()).join("\n")
}

#[test]
fn leaks_no_secret_and_escapes_injected_text() {
    let (input_directory, output_directory, (ports, mut peers)) =
        (create_temp_directory(), create_temp_directory(), create_hosts(["a"]));
    peers[0].name = INJECTION_PAYLOAD.into();
    let settings = json!({ "s3.client.secret_key": "MARK1", "remote.url": "https://u:MARK2@h/", "exporter.headers.Authorization": "Basic MARK3" });
    let node = MockNode {
        settings,
        cluster_settings: json!({ "smtp.password": "MARK4" }),
        ..MockNode::new("8.19.3", &peers[0], &[&peers[0]])
    };
    ports[0].serve_http(move |path| match node.handle_request(path) {
        _ if path.starts_with("/_dangling") => (500, r#"{"error":"bad login MARK5-of-ours"}"#.into()),
        (status, body) => {
            (status, body.replace(r#""jvm":{"#, r#""jvm":{"input_arguments":["-Dssl.keyStorePassword=MARK6"],"#))
        }
    });
    let log_text = format!(
        "[2027-01-02T03:00:00,000Z][INFO][n] [a] stopping ... {INJECTION_PAYLOAD} token=MARK7\ncurl -u a:MARK8 x\nX-Api-Key: MARK9\nsaid MARK5-of-ours\n"
    );
    let config_text = "keystore.password: a MARK10\nkey: |\n  MARK11\n-----BEGIN PRIVATE KEY-----\nMARK12\n-----END PRIVATE KEY-----\nnode.name: kept\n";
    for (name, text) in
        [("a.log", &log_text[..]), ("a.yml", config_text), ("more.log", &log_text.replace("MARK7", "MARK13"))]
    {
        fs::write(join_path(&input_directory, name), text).unwrap();
    }
    // Commands are displayed unmasked. The backslash makes MARK14 appear only in this command's output.
    let commands = format!(
        "logs = {{ local = 'cat {}' }}\nconfig = {{ local = 'cat {}' }}\nkeep-logs = {{ local = 'API_TOKEN=MA\\RK14 env | grep TOKEN' }}",
        join_path(&input_directory, "a.log"),
        join_path(&input_directory, "a.yml")
    );
    let (cluster_path, bundle_path) =
        (join_path(&input_directory, "quorate.toml"), join_path(&output_directory, "bundle"));
    fs::write(
        &cluster_path,
        format!("[commands]\n{commands}\n[[nodes]]\nname = 'a'\nurl = '{}'\n", ports[0].get_url()),
    )
    .unwrap();

    let mut terminal = spawn_quorate(&[
        "run",
        &ports[0].get_url().replace("//", "//u:MARK5-of-ours@"),
        "--cluster",
        &cluster_path,
        "--dir",
        &bundle_path,
        "--execute",
    ]);
    terminal.wait_for_text("enter continue");
    terminal.select_path("partitioned");
    terminal.wait_for_text("enter continue");
    terminal.send_keys("\r");
    terminal.wait_for_text("enter run");
    terminal.send_keys("\r");
    terminal.wait_for_text("to run it");
    terminal.send_keys(&format!("{}\r", quorate::util::text::truncate_line(INJECTION_PAYLOAD, 100)));
    terminal.wait_for_text("exit 0");
    terminal.send_keys(&format!(
        "n<img src=x> password=MARK15\rA{} {}\r",
        join_path(&input_directory, "more.log"),
        ports[0].get_url().trim_start_matches("http://")
    ));
    terminal.wait_for_text("Kept the log of");
    for view_number in 1..=8 {
        terminal.send_keys(&format!("{view_number}n{view_number}\r"));
        terminal.wait_for_text("Noted.");
    }
    terminal.send_keys("u");
    terminal.wait_for_text("clipboard");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);

    let commands: [&[&str]; 3] =
        [&["export", "-o", "case.tar.gz"], &["report", "-o", "r.html"], &["report", "-o", "r.md"]];
    for arguments in commands {
        run_command(Command::new(QUORATE).args(arguments).arg(&bundle_path).current_dir(&output_directory))
            .expect_output(0, "Wrote");
    }
    let all_content = read_all_files(&join_path(&output_directory, "")) + &terminal.read_raw_output();
    let leaks = all_content
        .match_indices("MARK")
        .map(|(index, _)| all_content[index..].chars().take(6).collect::<String>())
        .unique()
        .collect_vec();
    assert!(
        leaks.is_empty() && all_content.contains("node.name: kept") && all_content.contains("API_TOKEN"),
        "{leaks:?}"
    );
    assert!(!terminal.read_raw_output().contains("\x1b]0;"));
    let [html, markdown] =
        ["r.html", "r.md"].map(|name| fs::read_to_string(join_path(&output_directory, name)).unwrap());
    assert!(html.contains("&lt;script&gt;") && html.contains("&lt;img") && html.contains("stopping ..."));
    assert!(!["<script", "<img", "\x1b", "src=\"", "http-equiv=\"refresh"].iter().any(|markup| html.contains(markup)));
    let events = pulldown_cmark::Parser::new_ext(&markdown, pulldown_cmark::Options::ENABLE_TABLES);
    for event in events {
        use pulldown_cmark::{Event, Tag};
        match event {
            Event::Html(_) | Event::InlineHtml(_) => panic!("{event:?}"),
            Event::Start(Tag::Link { dest_url, .. }) => {
                assert!(markdown.contains(&format!("### E{}\n", dest_url.trim_start_matches("#e"))))
            }
            _ => {}
        }
    }
}

#[test]
fn removes_real_names_and_preserves_diagnosis_when_anonymizing() {
    let recovered_fixtures = [("opensearch", "recovered"), ("etcd", "recovered")];
    let fixtures = states::STATES_BY_SYSTEM
        .iter()
        .flat_map(|(system, states)| states.iter().map(move |state| (*system, state.name)))
        .chain(recovered_fixtures);
    for (system, state) in fixtures {
        let (temp_directory, key_directory, original_archive) =
            (create_temp_directory(), create_temp_directory(), get_fixture_path(system, state));
        let anonymized_archive = join_path(&temp_directory, "case.tar.gz");
        run_quorate(&["export", &original_archive, "--anonymize", "-o", &anonymized_archive])
            .expect_output(0, "Do not send that");
        let summarize_diagnosis = |archive_path: &str| {
            let diagnosis = run_quorate(&["diagnose", "--json", archive_path]).parse_json();
            let list_field_values = |array_key: &str, field: &str| {
                diagnosis[array_key]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|item| item[field].to_string())
                    .sorted()
                    .collect_vec()
            };
            (
                diagnosis["verdict"].clone(),
                diagnosis["recommended"]["reasons"].clone(),
                list_field_values("findings", "code"),
                list_field_values("sides", "votes"),
                list_field_values("nodes", "role"),
            )
        };
        assert_eq!(
            summarize_diagnosis(&anonymized_archive),
            summarize_diagnosis(&original_archive),
            "{system} {state}"
        );
        fs::rename(join_path(&temp_directory, "case.key.json"), join_path(&key_directory, "key")).unwrap();
        let pseudonym_map: Value =
            serde_json::from_slice(&fs::read(join_path(&key_directory, "key")).unwrap()).unwrap();
        assert!(pseudonym_map.as_object().unwrap().values().contains(&json!("127.77.0.1")));
        // Exclude the built-in runbook and the README, whose prose could match the names below.
        run_shell(
            &join_path(&temp_directory, ""),
            "tar xzf case.tar.gz --exclude '*/runbook/*' --exclude README.txt; : | tar czf case.tar.gz -T -",
        );
        let all_content = read_all_files(&join_path(&temp_directory, ""));
        for name in ["127.77.", "node-1", "shop", "orders", "refunds", "rs0", "/opt/lab", "\"n1\"", "holds the votes"] {
            let leak_context = all_content
                .find(name)
                .map(|index| all_content[index.saturating_sub(60)..].chars().take(120).collect::<String>());
            assert_eq!(leak_context, None, "{system} {state}");
        }
        for field in ["title", "says"] {
            assert!(
                !all_content.contains(&format!(r#""{field}":"(left out)""#)),
                "{system} {state}: a `{field}` is omitted"
            );
        }
    }
}

/// Starts two clusters. Only the one whose index equals `reachable_side` responds within the timeout.
fn start_two_sides(reachable_side_index: &Arc<AtomicUsize>) -> [MockPort; 3] {
    let (ports, [a, b, c]) = create_hosts(["a", "b", "c"]);
    for (side_index, port, peer) in [(0, &ports[0], &a), (0, &ports[1], &b), (1, &ports[2], &c)] {
        let node = match side_index {
            0 => MockNode { unreachable_names: vec!["c"], ..MockNode::new("8.19.3", peer, &[&a, &b, &c]) },
            _ => MockNode {
                cluster_uuid: "uuid-b",
                index_identity: Some(("orders-b", 2000)),
                ..MockNode::new("8.19.3", peer, &[peer])
            },
        };
        let reachable_side_index = reachable_side_index.clone();
        port.serve_http(move |path| {
            if reachable_side_index.load(Ordering::Relaxed) != side_index {
                std::thread::sleep(std::time::Duration::from_secs(20));
            }
            node.handle_request(path)
        });
    }
    ports
}

#[test]
fn merges_two_archives_into_one_verdict_and_imports_archive() {
    let (temp_directory, reachable_side_index) = (create_temp_directory(), Arc::new(AtomicUsize::new(0)));
    let urls = start_two_sides(&reachable_side_index).each_ref().map(MockPort::get_url).join(",");
    let [local_archive, peer_archive] = [(0, "DEGRADED"), (1, "UNKNOWN")].map(|(side_index, expected_verdict)| {
        reachable_side_index.store(side_index, Ordering::Relaxed);
        let (bundle_path, archive_path) = (
            join_path(&temp_directory, &format!("side-{side_index}")),
            join_path(&temp_directory, &format!("{side_index}.tar.gz")),
        );
        run_quorate(&["collect", &urls, "--timeout", "4s", "--dir", &bundle_path]).expect_output(0, expected_verdict);
        run_quorate(&["export", &bundle_path, "-o", &archive_path]).expect_output(0, "Wrote");
        archive_path
    });
    run_quorate(&["diagnose", &local_archive, &peer_archive])
        .expect_output(2, "SPLIT BRAIN")
        .expect_output(2, "Keep side A")
        .expect_output(2, "merges 2 captures");
    run_quorate(&["diagnose", &local_archive, &get_opensearch_fixture("healthy")])
        .expect_output(3, "apart; the limit for merging is 5 minutes");
    run_quorate(&["diagnose", &local_archive, &get_fixture_path("etcd", "healthy")])
        .expect_output(64, "different systems");

    reachable_side_index.store(0, Ordering::Relaxed);
    let mut terminal = spawn_quorate(&["resume", &join_path(&temp_directory, "side-0")]);
    terminal.wait_for_text("DEGRADED");
    terminal.send_keys(&format!("A{peer_archive}\r"));
    terminal.wait_for_text("Both sides together").wait_for_text("Salvage").wait_for_text("Stop losers");
    terminal.send_keys("q");
    terminal.wait_for_exit();
    run_quorate(&["report", &join_path(&temp_directory, "side-0"), "-o", &join_path(&temp_directory, "r.md")])
        .expect_output(0, "Wrote");
    assert!(fs::read_to_string(join_path(&temp_directory, "r.md")).unwrap().contains("the verdict was split-brain"));
}

#[test]
fn replays_timeline_without_commands_connections_or_writes() {
    let mut terminal = spawn_quorate(&["replay", &get_opensearch_fixture("recovered")]);
    terminal.wait_for_text("REPLAY 1/").wait_for_text("SPLIT BRAIN");
    terminal.send_keys("\rn\r]");
    terminal.wait_for_text("HEALTHY").wait_for_text("The incident is over: recovered");
    terminal.send_keys("[\x1b[C5");
    assert!(!terminal.wait_for_text("REPLAY 2/").wait_for_text("Opened on").read_screen().contains("is over"));

    let (temp_directory, ports) = (create_temp_directory(), start_three_nodes("8.19.3", |_, _| ()));
    let (bundle_path, cluster_path) =
        (join_path(&temp_directory, "bundle"), join_path(&temp_directory, "quorate.toml"));
    fs::write(
        &cluster_path,
        format!(
            "[commands]\nlogs = {{ local = 'echo run >> {}' }}\n[[nodes]]\nname = 'a'\nurl = '{}'",
            join_path(&temp_directory, "runs"),
            ports[0].get_url()
        ),
    )
    .unwrap();
    run_quorate(&["collect", "--cluster", &cluster_path, "--dir", &bundle_path]).expect_output(0, "Saved");
    let read_side_effects = || {
        (
            ports[0].count_connections(),
            fs::read(join_path(&temp_directory, "runs")).unwrap(),
            fs::read(format!("{bundle_path}/journal.jsonl")).unwrap(),
        )
    };
    let initial_side_effects = read_side_effects();
    let mut terminal = Terminal::spawn_process(&[QUORATE, "replay", &bundle_path], &[]);
    terminal.wait_for_text("REPLAY");
    terminal.send_keys("lw]lA\rq");
    assert_eq!(terminal.wait_for_exit(), 0);
    run_quorate(&["report", &bundle_path, "-o", &join_path(&temp_directory, "r.html")]).expect_output(0, "Wrote");
    run_quorate(&["verify", &bundle_path]).expect_output(0, "It is unsigned");
    assert!(read_side_effects() == initial_side_effects);
}
