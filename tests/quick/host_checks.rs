//! Runs the built-in runbooks' host checks under `sh`, and tests that each passes only on a successful observation.

mod actions;
mod host;

use host::{MockHost, SYSTEMS};
use quorate::engine::runbook::template::EscapeMode;

/// Puts `host` into a state in which `check` must not pass, and returns the output expected there.
fn arrange_failing_state(host: &mut MockHost, check_name: &str) -> &'static str {
    match check_name {
        "keep-logs-check" => "absent",
        "stop-check" => {
            host.set_systemd_unit(&format!("{}.service", host.runbook.name));
            "running"
        }
        "disk-check" => {
            host.run_setup_script(r#"touch "$DATA/../full""#);
            "FULL"
        }
        "cold-copy-check" => {
            host.assert_output("cold-copy", "");
            host.run_setup_script(r#"echo more >> "$DATA/snap/db""#);
            "different"
        }
        "set-aside-check" => "present",
        "separate-check" => "open",
        "separate-undo-check" => {
            host.run_setup_script("echo '-N QUORATE' > ip6tables.rules");
            "1"
        }
        "force-check" => {
            host.assert_output("keep-logs", "");
            "unarmed"
        }
        "force-setting-check" => {
            host.set_systemd_unit("etcd.service");
            host.run_setup_script("echo Environment=ETCD_FORCE_NEW_CLUSTER=true > systemd/unit");
            "forced"
        }
        "relist-check" => {
            host.assert_output("keep-logs", "");
            host.run_setup_script("sed -i /^server/d config/zoo.cfg");
            "0"
        }
        "list-size-check" => {
            host.assert_output("show-list", "server.1=192.0.2.1:2888:3888");
            "short"
        }
        "remove-bootstrap-check" => "1",
        "require-majority-check" => "low",
        "lower-quorum-check" => {
            // Nested keys, a quoted value and CRLF line endings.
            host.run_setup_script(
                r#"printf 'discovery:\r\n  zen:\r\n    minimum_master_nodes: "4"\r\n' >> config/elasticsearch.yml"#,
            );
            "4"
        }
        _ => panic!("the host check {check_name} has no test case"),
    }
}

/// Moves `host` from the failing state to one in which `check` must pass, using the runbook's action if any.
fn arrange_passing_state(host: &mut MockHost, check_name: &str) {
    match check_name {
        "stop-check" => {
            host.assert_output("stop", "");
            host.terminate_process();
        }
        "disk-check" => host.run_setup_script(r#"rm "$DATA/../full""#),
        "force-setting-check" => host.run_setup_script("sed -i 's/^/#/' systemd/unit"),
        "force-check" => host.assert_output("force-quorum", ""),
        "list-size-check" => host.run_setup_script("printf 'server.%s=peer:2888:3888\\n' 2 3 4 >> config/zoo.cfg"),
        _ => host.assert_output(check_name.strip_suffix("-check").unwrap(), ""),
    }
}

/// Asserts that `script` fails and names the tool, whenever one of the tools that it calls fails or is missing.
fn assert_tool_errors_are_reported(host: &MockHost, script: &str) {
    host.run_script(script, None);
    for tool in host.list_called_tools() {
        let failing_tool_output = host.run_script(script, Some(&tool));
        host.remove_tool(&tool);
        let missing_tool_output = host.run_script(script, None);
        host.install_tool(&tool);
        for output in [failing_tool_output, missing_tool_output] {
            assert!(
                output.exit_code != 0 && output.stderr.contains(&tool),
                "{} without {tool}: status {}, {}{}\n{script}",
                host.runbook.name,
                output.exit_code,
                output.stdout,
                output.stderr
            );
        }
    }
}

fn assert_checks_fail_closed(system: &str) {
    for (check_name, check) in MockHost::new(system).list_checks() {
        let mut host = MockHost::new(system);
        let failing_output = arrange_failing_state(&mut host, &check_name);
        let passing_output = host.render_template(EscapeMode::Text, &check.expected_output);
        assert_ne!(failing_output, passing_output);
        host.assert_output(&check_name, failing_output);
        arrange_passing_state(&mut host, &check_name);
        host.assert_output(&check_name, &passing_output);
        assert_tool_errors_are_reported(&host, &check.script);
    }
}

#[test]
fn verifies_elasticsearch_checks_fail_closed() {
    assert_checks_fail_closed("elasticsearch");
}

#[test]
fn verifies_etcd_checks_fail_closed() {
    assert_checks_fail_closed("etcd");
}

#[test]
fn verifies_mongodb_checks_fail_closed() {
    assert_checks_fail_closed("mongodb");
}

#[test]
fn verifies_zookeeper_checks_fail_closed() {
    assert_checks_fail_closed("zookeeper");
}

#[test]
fn covers_every_system() {
    assert!(quorate::systems::list_adapters().iter().all(|system| SYSTEMS.contains(&system.spec.name)));
}

#[test]
fn requires_pgrep_and_process_table_for_stop_check_without_pid_file() {
    for system in ["etcd", "mongodb", "zookeeper"] {
        let mut host = MockHost::new(system);
        host.assert_output("stop-check", "running");
        host.terminate_process();
        host.assert_output("stop-check", "stopped");
        assert_tool_errors_are_reported(&host, &host.get_script("stop-check"));
        // Simulate /proc mounted with hidepid.
        host.run_setup_script("rm -r proc/1");
        host.assert_command_rejected("stop-check", "proc/1");
    }
}

#[test]
fn fails_stop_check_while_systemd_restart_is_pending() {
    for system in SYSTEMS {
        let mut host = MockHost::new(system);
        host.set_systemd_unit("custom.service");
        host.assert_output("stop", "");
        host.terminate_process();
        host.run_setup_script("echo ActiveState=activating > systemd/state");
        host.assert_output("stop-check", "running");
    }
}

#[test]
fn detects_supervisor_restart_in_stop_check() {
    for system in ["etcd", "mongodb", "zookeeper"] {
        let host = MockHost::new(system);
        host.run_setup_script("echo supervisord > proc/2/comm");
        host.assert_output("keep-logs", "");
        host.run_setup_script("echo 3 > home/quorate-n1/pid");
        host.assert_output("stop-check", "running");
    }
}

#[test]
fn detects_open_data_files_and_requires_root_in_es_stop_check() {
    let mut host = MockHost::new("elasticsearch");
    host.terminate_process();
    host.run_setup_script(r#"ln -s "$DATA/snap/db" proc/2/fd/5"#);
    host.assert_output("stop-check", "running");
    host.run_setup_script("echo 1000 > uid");
    host.assert_command_rejected("stop-check", "only root");
}

#[test]
fn fails_disk_check_if_either_file_system_is_full() {
    for full_directory in ["snapshots", "my data"] {
        let host = MockHost::new("elasticsearch");
        host.run_setup_script(&format!("touch '{full_directory}/full'"));
        assert_eq!(host.run_command("disk-check").expect_output(0, "").stdout, "FULL\n");
    }
}

#[test]
fn reports_missing_data_directory_as_error() {
    for system in SYSTEMS {
        let mut host = MockHost::new(system);
        host.assert_output("keep-logs", "");
        host.terminate_process();
        host.run_setup_script("mv 'my data' unmounted");
        for check_name in ["disk-check", "cold-copy-check", "set-aside-check"] {
            host.assert_command_rejected(check_name, "my data");
        }
    }
}

#[test]
fn requires_every_ipv4_and_ipv6_rule_in_separate_check() {
    for system in SYSTEMS {
        let host = MockHost::new(system);
        host.assert_output("separate", "");
        for (rules_file, addresses) in
            [("iptables.rules", ["192.0.2.2", "192.0.2.7"]), ("ip6tables.rules", ["2001:db8::2", "2001:db8::7"])]
        {
            let rules = host.read_file(rules_file);
            // The packets of a server in a bridged container pass only this chain.
            assert!(rules.contains("-A FORWARD"), "{system}: {rules}");
            for address in addresses {
                let matching_rules = rules.lines().filter(|rule| rule.contains(address) && rule.contains("7000,7001"));
                assert_eq!(matching_rules.count(), 2, "{system}: {rules}");
            }
            for rule in rules.lines() {
                std::fs::write(host.get_path(rules_file), rules.replace(rule, "")).unwrap();
                host.assert_output("separate-check", "open");
            }
            std::fs::write(host.get_path(rules_file), rules).unwrap();
        }
        host.assert_output("separate-check", "apart");
        host.assert_output("separate-undo", "");
        host.assert_output("separate-undo-check", "0");
    }
}

#[test]
fn passes_separate_check_only_if_no_peer_port_is_reachable() {
    for system in SYSTEMS {
        let host = MockHost::new(system);
        host.assert_output("separate", "");
        for (probe_result, expected_output) in [
            ("192.0.2.2 7000 0", "192.0.2.2 port 7000 is reachable"),
            ("2001:db8::7 7001 1 connect: Connection refused", "2001:db8::7 port 7001 is reachable"),
            ("2001:db8::2 7001 1 connect: Network is unreachable", "apart"),
            ("192.0.2.7 7001 1 connect: No route to host", "apart"),
        ] {
            std::fs::write(host.get_path("probes"), probe_result).unwrap();
            host.assert_output("separate-check", expected_output);
        }
        for probe_result in ["192.0.2.7 7001 127 bash: not found", "192.0.2.7 7001 1 Too many open files"] {
            std::fs::write(host.get_path("probes"), probe_result).unwrap();
            host.assert_command_rejected("separate-check", "cannot probe 192.0.2.7 port 7001");
        }
    }
}

#[test]
fn rejects_fence_with_empty_peer_list_or_unresolvable_name() {
    for system in SYSTEMS {
        let mut host = MockHost::new(system);
        for (peers, expected_error) in [(&[][..], "no peer"), (&["192.0.2.2", "unknown.test"], "cannot resolve")] {
            host.set_peers(peers);
            for command in ["separate", "separate-check"] {
                host.assert_command_rejected(command, expected_error);
                assert!(!host.list_called_tools().contains("iptables"));
            }
        }
    }
}

#[test]
fn counts_unit_setting_in_remove_bootstrap_check() {
    let mut host = MockHost::new("elasticsearch");
    host.template_context["node"]["facts"]["run_by"] = "systemd".into();
    host.assert_output("remove-bootstrap", "");
    host.assert_output("remove-bootstrap-check", "0");
    assert_tool_errors_are_reported(&host, &host.get_script("remove-bootstrap-check"));
    host.run_setup_script("echo 'ExecStart=elasticsearch -Ecluster.initial_master_nodes=n1' > systemd/unit");
    host.assert_output("remove-bootstrap-check", "1");
}

#[test]
fn verifies_documented_docker_checks_fail_closed() {
    let manual_text = include_str!("../../docs/access.md").split("### Docker").nth(1).unwrap();
    let example = manual_text.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let example: toml::Table = example.parse().unwrap();
    let commands = example["commands"].as_table().unwrap();
    let get_script = |name: &str| commands[name]["local"].as_str().unwrap();
    let cases =
        [("cold-copy", "absent", "identical"), ("set-aside", "present", "aside"), ("stop", "running", "stopped")];
    assert_eq!(commands.keys().filter(|name| name.ends_with("-check")).count(), cases.len());
    for (action, failing_output, passing_output) in cases {
        let (mut host, check_script) = (MockHost::new("elasticsearch"), get_script(&format!("{action}-check")));
        host.run_script(check_script, None).expect_output(0, failing_output);
        host.run_script(get_script(action), None).expect_output(0, "");
        host.terminate_process();
        host.run_script(check_script, None).expect_output(0, passing_output);
        assert_tool_errors_are_reported(&host, check_script);
        // A misspelled node name matches neither a container nor a volume.
        host.template_context["name"] = "other".into();
        host.run_setup_script("rm -r srv/n1");
        assert_ne!(host.run_script(check_script, None).exit_code, 0, "{check_script}");
    }
}
