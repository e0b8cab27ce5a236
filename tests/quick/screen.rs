//! Tests the TUI by running the binary in a pseudo-terminal.

use crate::{
    mock::{MockNode, MockPort, create_hosts, start_three_nodes},
    runbooks::{CHOOSE_SIDE_TASK, format_runbook},
    support::{QUORATE, create_temp_directory, join_path, run_quorate, terminal::Terminal},
};

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

pub fn start_split_cluster() -> [MockPort; 3] {
    start_three_nodes("8.19.3", |index, node| {
        if index == 2 {
            *node = MockNode {
                cluster_uuid: "uuid-b",
                index_identity: Some(("orders-b", 2000)),
                ..MockNode::new("8.19.3", &node.local_peer, &[&node.local_peer])
            };
        }
    })
}

pub fn spawn_quorate(arguments: &[&str]) -> Terminal {
    Terminal::spawn_process(&[&[QUORATE], arguments].concat(), &[])
}

#[test]
fn completes_first_drill_using_only_screen_prompts() {
    let temp_directory = create_temp_directory();
    let mut terminal = Terminal::spawn_process(
        &[QUORATE, "drill", "--seed", "1"],
        &[("XDG_STATE_HOME", &join_path(&temp_directory, ""))],
    );
    terminal.wait_for_text("forced-node");
    terminal.send_keys("\r");
    terminal.wait_for_text("Nothing here is real").wait_for_text("DRILL");
    terminal.send_keys("\r++");
    terminal.wait_for_text("×16");
    terminal.follow_runbook("Data statement", |_, _| unreachable!("a drill must not request a shell command"));
    terminal.wait_for_text("a accept outstanding data");
    terminal.send_keys("a");
    terminal.wait_for_text("Accept the loss of 2 records waiting for a decision");
    terminal.send_keys("\r");
    terminal.wait_for_text("Your reason");
    terminal.send_keys("stock is recounted nightly\r");
    terminal.wait_for_text("accepted 2 records");
    terminal.follow_runbook("Debrief: recovered", |_, _| unreachable!("a drill must not request a shell command"));
    terminal.wait_for_text("writes lost        0 of").wait_for_text("writes, not records");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);
    assert!(terminal.wait_for_text("To repeat this drill").is_terminal_mode_restored());
}

#[test]
fn resumes_at_same_task_with_all_notes_after_sigkill() {
    let (temp_directory, ports) = (create_temp_directory(), start_split_cluster());
    let bundle_path = join_path(&temp_directory, "an incident");
    let mut terminal = spawn_quorate(&["run", &ports[0].get_url(), "--dir", &bundle_path]);
    terminal.wait_for_text("SPLIT BRAIN").wait_for_text("enter continue");
    terminal.send_keys("\r");
    terminal.wait_for_text("1 of 3").wait_for_text("No command can be given");
    terminal.send_keys("s");
    terminal.wait_for_text("2 of 3");
    terminal.send_keys("nузел 一番 password=hunter2\r");
    terminal.wait_for_text("Noted.");

    let mut second_terminal = spawn_quorate(&["resume", &bundle_path]);
    second_terminal.wait_for_text("another quorate process has");
    assert_eq!(second_terminal.wait_for_exit(), 69);

    terminal.send_signal("KILL");
    terminal.wait_for_exit();
    // Simulate a crash in the middle of writing the next journal entry.
    let mut journal = std::fs::OpenOptions::new().append(true).open(format!("{bundle_path}/journal.jsonl")).unwrap();
    std::io::Write::write_all(&mut journal, b"{\"seq\":").unwrap();
    run_quorate(&["verify", &bundle_path]).expect_output(0, "was killed");
    let mut terminal = spawn_quorate(&["resume", &bundle_path]);
    terminal.wait_for_text("2 of 3");
    terminal.send_keys("5");
    terminal.wait_for_text("узел 一番 password=[redacted]");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);
    assert!(!run_quorate(&["verify", &bundle_path]).expect_output(0, "is intact").stdout.contains("was killed"));
}

#[test]
fn avoids_rerunning_action_with_unknown_outcome() {
    // The node name must pass through two shells without expansion.
    let (temp_directory, ports) = (
        create_temp_directory(),
        start_three_nodes("8.19.3", |_, node| (node.master_id, node.local_peer.name) = (None, "it's $(id)".into())),
    );
    let (bundle_path, cluster_path, run_log_path) = (
        join_path(&temp_directory, "bundle"),
        join_path(&temp_directory, "quorate.toml"),
        join_path(&temp_directory, "runs"),
    );
    let nodes_toml = format!("[[nodes]]\nname = \"a\"\nurl = \"{}\"\n", ports[0].get_url());
    // A mock ssh that joins its arguments and passes them to a shell. Port checks fail without connecting.
    std::fs::write(join_path(&temp_directory, "ssh"), "shift; case $* in */dev/tcp*) exit 1;; esac; exec sh -c \"$*\"")
        .unwrap();
    let exec_toml = format!("exec = \"sh {} {{{{ host }}}}\"\n", join_path(&temp_directory, "ssh"));
    let commands_toml = format!(
        "[commands]\nkeep-logs = \"echo {{{{ node.name }}}} >> {run_log_path}; while [ -e {run_log_path} ]; do sleep 0.1; done\"\n"
    );
    std::fs::write(&cluster_path, format!("{exec_toml}{commands_toml}{nodes_toml}")).unwrap();
    let mut terminal = spawn_quorate(&["run", "--cluster", &cluster_path, "--dir", &bundle_path, "--execute"]);
    terminal.wait_for_text("enter continue");
    terminal.send_keys("\r");
    terminal.wait_for_text("enter run");
    terminal.send_keys("\r");
    let confirmation_text = terminal
        .wait_until("the prompt", |screen| Some(screen.split_once("Type ")?.1.split_once(" to run")?.0.to_owned()));
    terminal.send_keys("wrong\r");
    terminal.wait_for_text("exactly");
    terminal.send_keys(&format!("\x15{confirmation_text}\r"));
    terminal.wait_until("the command's output", |_| {
        std::fs::read_to_string(&run_log_path).ok().filter(|text| text == "it's $(id)\n")
    });
    terminal.send_signal("KILL");
    terminal.wait_for_exit();
    spawn_quorate(&["resume", &bundle_path, "--execute"]).wait_for_text("Its outcome was not seen");
    assert_eq!(std::fs::read_to_string(&run_log_path).unwrap(), "it's $(id)\n");
}

#[test]
fn renders_every_view_at_any_size_and_opens_raw_reply_of_finding() {
    let (temp_directory, ports) = (create_temp_directory(), start_split_cluster());
    let mut terminal = Terminal::spawn_process(
        &[QUORATE, "run", &ports[0].get_url(), "--dir", &join_path(&temp_directory, "bundle")],
        &[("NO_COLOR", "1")],
    );
    terminal.wait_for_text("enter continue");
    for (column_count, row_count) in [(1, 1), (50, 14), (160, 50), (80, 24)] {
        terminal.resize_screen(column_count, row_count);
        terminal.send_keys("1234567\x1b[F?x1b\r\x03p\x03");
    }
    terminal.send_keys("nmark\r");
    terminal.wait_for_text("Noted.");
    terminal.send_keys("f");
    assert!(terminal.copy_to_clipboard().contains("2 separate clusters"));
    terminal.send_keys("\r");
    terminal.wait_for_text("Evidence for finding different-identities").wait_for_text("\"master_node\": \"id-a\"");
    assert!(!terminal.read_raw_output().contains("38;5;"));
}

#[test]
fn ignores_pasted_text_as_keys_and_restores_terminal_on_signal() {
    let (temp_directory, ports) = (create_temp_directory(), start_split_cluster());
    let mut terminal = spawn_quorate(&["run", &ports[0].get_url(), "--dir", &join_path(&temp_directory, "bundle")]);
    terminal.wait_for_text("enter continue");
    terminal.send_keys("\x1b[200~quorate\r\r\x1b[201~nmark\r");
    terminal.wait_for_text("Noted.").wait_for_text("Start here");
    terminal.send_signal("TERM");
    assert_eq!(terminal.wait_for_exit(), 0);
    assert!(terminal.wait_for_text("quorate resume").is_terminal_mode_restored());
}

#[test]
fn limits_requests_to_unresponsive_node_and_keeps_polling_others() {
    let (temp_directory, (ports, [a, b, c])) = (create_temp_directory(), create_hosts(["a", "b", "c"]));
    ports.iter().zip([&a, &b]).for_each(|(port, peer)| {
        MockNode { unreachable_names: vec!["c"], ..MockNode::new("8.19.3", peer, &[&a, &b, &c]) }.serve_on_port(port)
    });
    ports[2].serve_bytes(|_| {
        std::thread::sleep(std::time::Duration::from_secs(60));
        Vec::new()
    });
    let terminal =
        spawn_quorate(&["run", &ports[0].get_url(), "--timeout", "4s", "--dir", &join_path(&temp_directory, "bundle")]);
    terminal.wait_for_text("DEGRADED").wait_for_text("▁▁▁▁▁").wait_for_text("×××××");
    let count_requests = |port: &MockPort| {
        port.requests.lock().unwrap().iter().filter(|request| request.contains("quorate-none")).count()
    };
    assert!(
        count_requests(&ports[2]) < count_requests(&ports[0]),
        "{} {}",
        count_requests(&ports[2]),
        count_requests(&ports[0])
    );
}

#[test]
fn stops_only_clone_selected_by_operator() {
    let (temp_directory, (ports, cloned_peers)) = (create_temp_directory(), create_hosts(["hazel", "hazel"]));
    for (port, peer) in ports.iter().zip(&cloned_peers) {
        let settings = serde_json::json!({ "discovery.zen.minimum_master_nodes": "2" });
        MockNode {
            cluster_uuid: "_na_",
            master_id: None,
            settings,
            shard: None,
            ..MockNode::new("6.8.23", peer, &[peer])
        }
        .serve_on_port(port);
    }
    let mut terminal = spawn_quorate(&[
        "run",
        &ports[0].get_url(),
        &ports[1].get_url(),
        "--dir",
        &join_path(&temp_directory, "bundle"),
    ]);
    terminal.follow_runbook("Which node is the clone?", |_, _| "packed".into());
    terminal.send_keys("j\rit was made yesterday\r");
    terminal.wait_for_text("Stop hazel").wait_for_text("0/1 rejoined");
    let lowest_port = ports.iter().map(MockPort::get_port_number).min().unwrap();
    terminal.wait_for_text(&format!("Run on hazel (127.0.0.1:{lowest_port})"));
    // A mock node reports its port as its PID.
    assert!(terminal.copy_to_clipboard().contains(&format!("\npid={lowest_port}\n")));
}

/// Runs `tasks` against two one-node clusters. The nodes return HTTP 502 while the returned flag is false.
fn start_toggleable_clusters(temp_directory: &tempfile::TempDir, tasks: &str) -> (Terminal, Arc<AtomicBool>) {
    let ((ports, peers), is_responding) = (create_hosts(["a", "b"]), Arc::new(AtomicBool::new(true)));
    for ((port, peer), uuid) in ports.iter().zip(&peers).zip(["uuid-a", "uuid-b"]) {
        let (node, is_responding) =
            (MockNode { cluster_uuid: uuid, ..MockNode::new("8.19.3", peer, &[peer]) }, is_responding.clone());
        port.serve_http(move |path| {
            if is_responding.load(Ordering::Relaxed) { node.handle_request(path) } else { (502, String::new()) }
        });
    }
    let (runbook_path, bundle_path) = (join_path(temp_directory, "mine.md"), join_path(temp_directory, "bundle"));
    std::fs::write(&runbook_path, format_runbook(tasks)).unwrap();
    (
        spawn_quorate(&[
            "run",
            &ports[0].get_url(),
            &ports[1].get_url(),
            "--runbook",
            &runbook_path,
            "--dir",
            &bundle_path,
        ]),
        is_responding,
    )
}

#[test]
fn restores_side_selection_after_all_nodes_are_unresponsive() {
    let temp_directory = create_temp_directory();
    let (terminal, is_responding) = start_toggleable_clusters(&temp_directory, CHOOSE_SIDE_TASK);
    terminal.wait_for_text("intended votes");
    is_responding.store(false, Ordering::Relaxed);
    terminal.wait_for_text("There is no side to keep");
    is_responding.store(true, Ordering::Relaxed);
    terminal.wait_for_text("intended votes");
}

#[test]
fn limits_override_to_checks_shown_in_dialog() {
    let temp_directory = create_temp_directory();
    let checks_yaml = "  - { see: 'false', says: Never }\n  - { see: 'verdict != \"unknown\"', says: Seen }\n";
    let (mut terminal, is_responding) =
        start_toggleable_clusters(&temp_directory, &format!("### Wait\n```gate\nchecks:\n{checks_yaml}```\n"));
    terminal.wait_for_text("✓ observed");
    terminal.send_keys("o");
    terminal.wait_for_text("without proof of: Never.");
    is_responding.store(false, Ordering::Relaxed);
    terminal.wait_for_text("UNKNOWN");
    terminal.send_keys("why\r");
    terminal.wait_for_text("changed meanwhile").wait_for_text("Never; Seen.");
}

#[test]
fn asks_for_confirmation_when_skipping_displayed_fence() {
    let temp_directory = create_temp_directory();
    let fence_yaml =
        "kind: fence\noptional: true\nlocal: echo up\nundo: { local: echo down }\nuntil:\n  - attest: Done";
    let (mut terminal, _) = start_toggleable_clusters(
        &temp_directory,
        &format!("### Fence\n```action\n{fence_yaml}\n```\n{CHOOSE_SIDE_TASK}"),
    );
    terminal.wait_for_text("echo up").wait_for_text("1 may be up");
    terminal.send_keys("s");
    terminal.wait_for_text("Skip this fence?");
    terminal.send_keys("s");
    assert!(!terminal.wait_for_text("intended votes").read_screen().contains("be up"));
}

#[test]
fn shows_start_of_command_below_long_text_and_scrolls_through_both() {
    let temp_directory = create_temp_directory();
    let paragraphs: String = (1..=12).map(|number| format!("Paragraph {number}.\n\n")).collect();
    let script: String = (1..=6).map(|number| format!("  echo line-{number}\n")).collect();
    let task =
        format!("### Long\n{paragraphs}```action\nkind: other\nlocal: |\n{script}until:\n  - attest: Done\n```\n");
    let (mut terminal, _) = start_toggleable_clusters(&temp_directory, &task);
    let screen = terminal.wait_for_text("Run from this machine:").read_screen();
    for expected_text in ["Long", "Paragraph 1.", "┃ echo line-2", "↓ 4 more lines", "? attest"] {
        assert!(screen.contains(expected_text), "{expected_text}:\n{screen}");
    }
    // Both the text and the command are marked as truncated.
    assert_eq!(screen.matches("more lines").count(), 2, "{screen}");
    terminal.send_keys(&"j".repeat(10));
    terminal.wait_for_text("Paragraph 8.").wait_for_text("┃ echo line-1");
    terminal.send_keys(&"j".repeat(30));
    terminal.wait_for_text("Paragraph 12.").wait_for_text("┃ echo line-6");
}

/// Starts the `forced-node` drill with its bundle in `directory`/bundle, and dismisses the briefing.
fn start_drill(temp_directory: &tempfile::TempDir) -> Terminal {
    let mut terminal = Terminal::spawn_process(
        &[QUORATE, "drill", "forced-node", "--seed", "7", "--dir", &join_path(temp_directory, "bundle")],
        &[("XDG_STATE_HOME", &join_path(temp_directory, ""))],
    );
    terminal.wait_for_text("Nothing here is real");
    terminal.send_keys("\r+");
    terminal.wait_for_text("×4").wait_for_text("enter continue");
    terminal
}

fn advance_drill(terminal: &mut Terminal, expected_text: &str) {
    terminal.follow_runbook(expected_text, |_, _| unreachable!("a drill must not request a shell command"));
}

#[test]
fn shows_every_tab_when_padded_labels_overflow() {
    let temp_directory = create_temp_directory();
    let mut terminal = start_drill(&temp_directory);
    advance_drill(&mut terminal, "Block writes on side B");
    terminal.wait_for_text("┌ Guide Findings (4) Nodes Links Timeline Fences (1+1?) Evidence Salvage ─");
    terminal.resize_screen(64, 24);
    terminal.wait_for_text("┌ Guide Findings Nodes Links Timeline Fences Evidence Salvage ─");
    terminal.resize_screen(50, 24);
    terminal.send_keys("5");
    terminal.wait_for_text("┌ Guid Find Node Link Timeline Fenc Evid Salv ─");
}

#[test]
fn shows_selected_side_without_scrolling_during_inject() {
    let temp_directory = create_temp_directory();
    let mut terminal = start_drill(&temp_directory);
    advance_drill(&mut terminal, "Which side is kept?");
    terminal.send_keys("i");
    terminal.wait_for_text(" » ").wait_for_text("more lines").wait_for_text("▶ Keep side A");
    terminal.send_keys("\x1b[C");
    terminal.wait_for_text("▶ Keep side B").wait_for_text("Which side is kept?");
}

#[test]
fn keeps_node_panel_border_below_run_dialog() {
    let temp_directory = create_temp_directory();
    let mut terminal = start_drill(&temp_directory);
    advance_drill(&mut terminal, "Type node-1 to run it");
    terminal.wait_for_text("├ Nodes ─");
}

#[test]
fn labels_dataset_key_and_retained_path() {
    let temp_directory = create_temp_directory();
    let mut terminal = start_drill(&temp_directory);
    advance_drill(&mut terminal, "Which side is kept?");
    terminal.send_keys("8");
    terminal.wait_for_text("dataset: events  key: stock");
    terminal.send_keys("6\x1b[F");
    terminal.wait_for_text("Output of salvage-repository: /mnt/backups/");
}

#[test]
fn escapes_backticks_in_notes_but_not_in_report_advice() {
    let temp_directory = create_temp_directory();
    let mut terminal = start_drill(&temp_directory);
    terminal.send_keys("nI ran `quorate attach` <b>\r");
    terminal.wait_for_text("Noted.");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);
    let report_path = join_path(&temp_directory, "report.md");
    run_quorate(&["report", &join_path(&temp_directory, "bundle"), "-o", &report_path]).expect_output(0, "Wrote");
    let report = std::fs::read_to_string(report_path).unwrap();
    assert!(report.contains("logs with `quorate attach`.") && !report.contains(r"logs with \`"), "{report}");
    assert!(report.contains(r"I ran \`quorate attach\` \<b\>"), "{report}");
}
