//! Tests that the built-in runbooks' action scripts exit at the first error and refuse unsafe operations.

use super::host::{MockHost, SYSTEMS};

/// Returns an etcd host whose member ran as `etcd.service`, and was stopped with the runbook's command.
fn create_stopped_etcd_unit() -> MockHost {
    let mut host = MockHost::new("etcd");
    host.set_systemd_unit("etcd.service");
    host.assert_output("stop", "");
    host.terminate_process();
    host
}

#[test]
fn stops_action_at_first_error() {
    for system in SYSTEMS {
        for (action, tool) in [("cold-copy", "cp"), ("set-aside", "mv"), ("keep-logs", "tar")] {
            let mut host = MockHost::new(system);
            host.assert_output("stop", "");
            host.run_setup_script("cp -a 'my data' second; echo \"$ROOT/second/${DATA##*/}\" > second-path");
            let second_directory = host.read_file("second-path").trim().to_owned();
            host.template_context["node"]["facts"]["data_dirs"].as_array_mut().unwrap().push(second_directory.into());
            assert_ne!(host.run_script(&host.get_script(action), Some(tool)).exit_code, 0, "{system} {action}");
            let calls = host.read_file("calls");
            let calls_after_error = calls.lines().skip_while(|call| !call.starts_with(&format!("{tool} ")));
            assert_eq!(calls_after_error.count(), 1, "{system} {action}: {calls}");
        }
        let host = MockHost::new(system);
        assert_ne!(host.run_script(&host.get_script("separate"), Some("iptables")).exit_code, 0);
        assert!(!host.list_called_tools().contains("ip6tables"));
    }
}

#[test]
fn keeps_parent_shell_running_after_failed_script() {
    for system in SYSTEMS {
        let host = MockHost::new(system);
        let script = format!("{}\necho \"status $?\"; false; echo alive", host.get_script("cold-copy"));
        host.run_script(&script, Some("cp")).expect_output(0, "status 3 alive");
    }
}

#[test]
fn copies_symlink_targets_in_cold_copy() {
    for system in SYSTEMS {
        let host = MockHost::new(system);
        host.run_setup_script(r#"mv "$DATA/wal" other-disk; ln -s "$ROOT/other-disk" "$DATA/wal""#);
        host.assert_output("cold-copy", "");
        host.run_setup_script("echo overwritten > other-disk/0.wal");
        host.run_setup_script(r#"grep -x records "$DATA.quorate-copy-T/wal/0.wal""#);
    }
}

#[test]
fn stops_systemd_unit_for_any_name_and_cgroup_version() {
    for system in SYSTEMS {
        let host = MockHost::new(system);
        host.set_systemd_unit("custom.service");
        host.run_setup_script("printf '%s\\n' 2:cpu:/ 1:name=systemd:/system.slice/custom.service > proc/$PID/cgroup");
        host.assert_output("stop", "");
        assert!(host.read_file("calls").contains("systemctl stop custom.service"), "{system}");
    }
}

#[test]
fn kills_server_that_an_unrelated_unit_launched() {
    // `stop` must not stop sshd or cron. A unit without a main process restarts nothing.
    for (unit, main_pid) in [("ssh.service", 2), ("crond.service", 2), ("rc-local.service", 0)] {
        for system in SYSTEMS {
            let host = MockHost::new(system);
            host.set_systemd_unit(unit);
            host.run_setup_script(&format!("echo MainPID={main_pid} > systemd/main"));
            host.assert_output("stop", "");
            let calls = host.read_file("calls");
            assert!(calls.contains("kill 99999999") && !calls.contains("systemctl stop"), "{system} {unit}: {calls}");
        }
    }
}

#[test]
fn refuses_to_kill_server_that_systemd_would_restart() {
    for system in SYSTEMS {
        // A wrapper script as the main process, a delegated cgroup, and a user unit with the name of a system unit.
        let user_unit = format!("../user.slice/user@1000.service/app.slice/{system}.service");
        for cgroup in ["custom.service", "custom.service/main", &user_unit] {
            let host = MockHost::new(system);
            host.set_systemd_unit(cgroup);
            host.run_setup_script("echo MainPID=2 > systemd/main");
            host.assert_command_rejected("stop", "systemd user unit or wrapper");
        }
    }
}

#[test]
fn refuses_to_stop_or_start_supervised_server() {
    for (setup_script, expected_error) in [
        ("echo 0::/kubepods.slice/cri-containerd-1.scope > proc/$PID/cgroup", "Kubernetes"),
        ("echo 0::/system.slice/docker-1.scope > proc/$PID/cgroup", "container"),
        ("echo \"$PID (server) S 0 1\" > proc/$PID/stat", "container"),
        ("echo supervisord > proc/2/comm", "supervisord"),
    ] {
        for system in SYSTEMS {
            let host = MockHost::new(system);
            host.run_setup_script(setup_script);
            let commands = match system {
                "elasticsearch" => &["stop"][..],
                "etcd" => &["stop", "start", "join"],
                _ => &["stop", "start"],
            };
            commands.iter().for_each(|command| host.assert_command_rejected(command, expected_error));
        }
    }
}

#[test]
fn refuses_etcd_static_pod_during_restart_backoff() {
    let mut host = MockHost::new("etcd");
    host.assert_output("keep-logs", "");
    host.terminate_process();
    host.run_setup_script("touch etc/kubernetes/manifests/etcd.yaml");
    for command in ["stop", "stop-check", "set-aside", "start", "join"] {
        host.assert_command_rejected(command, "static pod");
    }
}

#[test]
fn refuses_etcd_with_config_file_before_stopping() {
    for setup_script in [
        r"printf 'ETCD_CONFIG_FILE=config/etcd.yml\0' > proc/$PID/environ",
        r"printf '%s\0' etcd --config-file config/etcd.yml > proc/$PID/cmdline",
    ] {
        let host = MockHost::new("etcd");
        host.run_setup_script(&format!("touch config/etcd.yml; {setup_script}"));
        for command in ["stop", "join", "force-quorum", "force-check"] {
            host.assert_command_rejected(command, "config file");
        }
    }
}

#[test]
fn refuses_etcd_start_while_force_new_cluster_is_set() {
    for setup_script in [
        "echo 'ExecStart=/usr/bin/etcd --force-new-cluster' > systemd/unit",
        "echo 'Environment=ETCD_NAME=n1 ETCD_FORCE_NEW_CLUSTER=1' > systemd/loaded",
        "echo ETCD_FORCE_NEW_CLUSTER=true > systemd/environment",
        r#"echo "EnvironmentFiles=$ROOT/env (ignore_errors=yes)" > systemd/loaded
           echo 'ETCD_FORCE_NEW_CLUSTER="true"' > env"#,
        r#"echo "EnvironmentFiles=$ROOT/env (ignore_errors=yes)" > systemd/loaded
           echo "ETCD_CONFIG_FILE='$ROOT/etcd.yml'" > env; echo 'force-new-cluster: true' > etcd.yml"#,
    ] {
        let host = create_stopped_etcd_unit();
        host.run_setup_script(setup_script);
        host.assert_output("force-setting-check", "forced");
        host.assert_command_rejected("join", "force-new-cluster is set");
        host.assert_command_rejected("start", "force-new-cluster is set");
    }
}

#[test]
fn joins_etcd_and_starts_unit_when_force_setting_is_off() {
    let host = create_stopped_etcd_unit();
    host.run_setup_script(
        r#"printf '%s\n' '#ETCD_FORCE_NEW_CLUSTER=true' 'ETCD_FORCE_NEW_CLUSTER="false"' > env
           printf 'EnvironmentFiles=%s (ignore_errors=yes)\n' "$ROOT/env" "$ROOT/absent" > systemd/loaded"#,
    );
    host.assert_output("force-setting-check", "clear");
    host.assert_output("join", "");
    assert!(host.read_file("home/quorate-n1/launch").contains("\0--initial-cluster-state=existing\0"));
    assert!(host.read_file("calls").ends_with("systemctl start etcd.service\n"));
}

#[test]
fn omits_etcd_discovery_settings_from_join() {
    let mut host = MockHost::new("etcd");
    host.run_setup_script(
        r"printf '%s\0' ETCD_DISCOVERY_SRV=a.test ETCD_NAME=n1 > proc/$PID/environ
          printf '%s\0' etcd --discovery-srv a.test --discovery-insecure-transport --name discovery \
              -discovery=http://a.test --logger=zap --discovery-token b > proc/$PID/cmdline",
    );
    host.assert_output("stop", "");
    host.terminate_process();
    host.assert_output("join", "");
    let arguments = host.read_file("home/quorate-n1/launch").replace('\0', " ");
    let expected_arguments = " ETCD_NAME=n1 etcd --name discovery --logger=zap --initial-cluster-state=existing ";
    assert!(arguments.contains(expected_arguments) && !arguments.contains("a.test"), "{arguments}");
}

#[test]
fn starts_etcd_without_inherited_etcd_variables() {
    let host = create_stopped_etcd_unit();
    let prelude = r#"export ETCD_FORCE_NEW_CLUSTER=true ETCD_VERSION=3.4 LANGUAGE=en
        setsid() { export -p > "$ROOT/launch-environment"; }"#;
    host.run_script(&format!("{prelude}\n{}", host.get_script("join")), None).expect_output(0, "");
    let environment = host.read_file("launch-environment");
    assert!(environment.contains("LANGUAGE") && !environment.contains("ETCD_"), "{environment}");
}

#[test]
fn forces_etcd_for_one_start_only() {
    let host = create_stopped_etcd_unit();
    host.assert_output("force-quorum", "");
    host.assert_output("start", "");
    assert!(host.read_file("home/quorate-n1/launch").ends_with("\0--force-new-cluster\0"));
    host.assert_output("start", "");
    assert!(!host.list_called_tools().contains("setsid"));
}

#[test]
fn skips_etcd_force_when_voters_are_returning() {
    let mut host = create_stopped_etcd_unit();
    host.assert_output("force-quorum", "");
    host.template_context["incident"]["answers"]["voters"] = "returning".into();
    host.assert_output("start", "");
    assert!(host.read_file("calls").ends_with("systemctl start --no-block etcd.service\n"));
}

#[test]
fn reads_zookeeper_data_path_from_config_and_keeps_ipv6_server() {
    let mut host = MockHost::new("zookeeper");
    host.template_context["node"]["facts"]["data_dirs"] = serde_json::json!([]);
    host.set_peers(&["2001:db8::2"]);
    host.assert_output("relist", "");
    assert_eq!(host.read_file("my data/myid"), "1\n");
    host.run_setup_script("echo server.3=192.0.2.3:2888:3888 >> config/zoo.cfg");
    host.assert_output("relist-check", "3");
    host.assert_output("shorten-list", "");
    host.assert_output("relist-check", "2");
}

#[test]
fn refuses_zookeeper_relist_with_standalone_main_class() {
    let host = MockHost::new("zookeeper");
    host.run_setup_script(r"printf '%s\0' java ZooKeeperServerMain config/zoo.cfg > proc/$PID/cmdline");
    host.assert_output("stop", "");
    host.assert_command_rejected("relist", "QuorumPeerMain");
}

#[test]
fn reads_majority_from_config_file_and_never_lowers_it() {
    let mut host = MockHost::new("elasticsearch");
    // The fact is the cluster's dynamic setting, which a node with an empty data directory does not have.
    host.template_context["node"]["facts"]["zen"] = true.into();
    host.template_context["node"]["facts"]["minimum_master_nodes"] = 2.into();
    let mut tasks = host.runbook.steps.iter().flat_map(|step| &step.tasks);
    let task = tasks.find(|task| task.title.text.ends_with("}} need a majority")).unwrap();
    let context = minijinja::value::Serde(&host.template_context).into();
    assert_eq!(host.runbook.evaluate_condition(&task.scope.condition.as_ref().unwrap().text, &context), Ok(true));

    host.run_setup_script("echo 'discovery.zen.minimum_master_nodes: 3' > config/elasticsearch.yml");
    host.assert_output("require-majority", "");
    assert_eq!(host.read_file("config/elasticsearch.yml"), "discovery.zen.minimum_master_nodes: 3\n");
}

#[test]
fn starts_elasticsearch_2_with_options_before_settings() {
    let mut host = MockHost::new("elasticsearch");
    let facts = &mut host.template_context["node"]["facts"];
    (facts["setting_option"], facts["pid_file"]) = ("--".into(), "/run/es.pid".into());
    facts["config_variable"] = serde_json::Value::Null;
    let command =
        host.render_template(quorate::engine::runbook::template::EscapeMode::Shell, &host.get_script("start"));
    assert!(command.contains("/bin/elasticsearch -d -p /run/es.pid --path.conf="), "{command}");
}

#[test]
fn reads_unreported_elasticsearch_config_directory_from_process() {
    let mut host = MockHost::new("elasticsearch");
    host.template_context["node"]["facts"]["config_dir"] = serde_json::Value::Null;
    host.run_setup_script(r#"printf 'A=1\0ES_PATH_CONF=%s\0' "$ROOT/config" > proc/$PID/environ"#);
    host.assert_output("stop", "");
    host.terminate_process();
    host.assert_output("remove-bootstrap", "");
    assert!(host.read_file("config/elasticsearch.yml").starts_with("#cluster.initial_master_nodes"));
}
