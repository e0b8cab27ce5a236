//! A temporary directory that simulates the host of the node `n1`, for running a runbook's scripts.

use crate::support::{CommandOutput, create_temp_directory, run_command};
use minijinja::{Value, value::Serde};
use quorate::{
    engine::runbook::{Runbook, STOP_CHECK_NAME, TaskBody, template::EscapeMode},
    systems,
};
use serde_json::json;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::symlink,
    process::Command,
};

pub const SYSTEMS: [&str; 4] = ["elasticsearch", "etcd", "mongodb", "zookeeper"];
const STUB_TOOL_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/quick/host_checks/stub-tool");
const STUB_TOOL_NAMES: &str = "awk cat chown cp df diff docker du find getent grep gzip id ip6tables iptables journalctl ls \
    mkdir mv pgrep readlink sed setsid sleep sort ss stat systemctl tail tar timeout tr";
/// Exceeds the kernel's maximum PID, so it cannot match a real process.
const MOCK_PID: u32 = 99_999_999;
/// The absolute paths in a script that are redirected into the temporary directory.
const REDIRECTED_PATHS: [&str; 4] = ["/proc/", "/run/systemd/", "/etc/kubernetes/", "/srv/"];

/// Creates the initial state: a running server that was started from a shell, on a host without systemd.
const SETUP_SCRIPT: &str = r#"
    mkdir -p home config logs snapshots systemd run/systemd etc/kubernetes/manifests srv/n1 "$DATA/snap" "$DATA/wal"
    echo records | tee "$DATA/snap/db" "$DATA/wal/0.wal" "$DATA/mongod.lock" srv/n1/db logs/server.log
    mkdir -p proc/1 proc/2/fd proc/self proc/net proc/$PID/fd; touch proc/net/if_inet6; echo 0 > uid
    echo '1 (init) S 0 1' > proc/1/stat; echo bash > proc/2/comm; ln -s /dev/null proc/2/fd/0
    echo 0::/user.slice/session-1.scope | tee proc/self/cgroup proc/$PID/cgroup
    echo "$PID (server) S 2 2" > proc/$PID/stat; printf 'ETCD_NAME=n1\0' > proc/$PID/environ
    printf '%s\0' server "$ROOT/config/zoo.cfg" > proc/$PID/cmdline
    ln -s "$ROOT" proc/$PID/cwd; ln -s /opt/jdk/bin/java proc/$PID/exe; ln -s "$ROOT/logs/server.log" proc/$PID/fd/2
    ln -s "$DATA/snap/db" "$DATA/wal/0.wal" "$DATA/mongod.lock" proc/$PID/fd
    printf '%s\n' "dataDir=${DATA%/*}" server.1=192.0.2.1:2888:3888 > config/zoo.cfg
    printf '%s\n' 'cluster.initial_master_nodes: [n1]' 'node.name: n1' > config/elasticsearch.yml
    echo ActiveState=inactive > systemd/state; echo MainPID=$PID > systemd/main
    touch calls systemd/unit systemd/loaded systemd/environment
"#;

pub struct HostCheck {
    pub script: String,
    /// A template for the output with which the check passes.
    pub expected_output: String,
}

pub struct MockHost {
    pub runbook: Runbook,
    pub template_context: serde_json::Value,
    root_path: String,
    data_directory: String,
    _temp_directory: tempfile::TempDir,
}

impl MockHost {
    pub fn new(system: &str) -> Self {
        let temp_directory = create_temp_directory();
        let root_path = temp_directory.path().canonicalize().unwrap().to_str().unwrap().to_owned();
        let data_directory =
            format!("{root_path}/my data/{}", if system == "zookeeper" { "version-2" } else { "member" });
        let node = json!({
            "name": "n1", "host": "192.0.2.1", "side": "A", "status": "answered", "loser": true,
            "facts": {
                "port": 7000, "client_port": 7000, "peer_port": 7000, "peer_ports": [7000], "transport_port": 7000,
                "peer_host": "192.0.2.1", "peer_hosts": ["192.0.2.1"], "transport_host": "192.0.2.1",
                "data_dirs": [data_directory], "db_path": data_directory, "repo_dir": format!("{root_path}/snapshots"),
                "config_dir": format!("{root_path}/config"), "log_dir": format!("{root_path}/logs"),
                "home": "/opt/es", "setting_option": "-E", "java_variable": "ES_JAVA_HOME", "config_variable": "ES_PATH_CONF",
                "program": "elasticsearch", "run_by": "hand", "pid": MOCK_PID, "initial_cluster": "n1=http://192.0.2.1:7000",
                "full_list": ["server.1=192.0.2.1:2888:3888", "server.2=[2001:db8::2]:2888:3888"], "full_list_id": 1,
            },
        });
        let template_context = json!({
            "node": node, "name": "n1", "job": { "stamp": "T" },
            "incident": { "majority": 2, "safe_majority": 2, "survivor": "n1", "followers": ["n2"], "answers": { "voters": "gone" } },
        });
        let system = &systems::find_system(system).unwrap().adapter;
        let runbook = Runbook::load_built_in_runbook(system).unwrap();
        let mut host = Self { runbook, template_context, root_path, data_directory, _temp_directory: temp_directory };
        host.set_peers(&["192.0.2.2", "2001:db8::2", "peer.test"]);
        host.run_setup_script(SETUP_SCRIPT);
        fs::create_dir(host.get_path("bin")).unwrap();
        STUB_TOOL_NAMES.split_whitespace().for_each(|tool| host.install_tool(tool));
        host
    }

    /// Defines `hosts` as the nodes `n2`, `n3`, ... on side B. `n1` is on side A.
    pub fn set_peers(&mut self, hosts: &[&str]) {
        let peers = hosts.iter().zip(2..).map(|(host, node_number)| {
            let facts = json!({
                "port": 7001, "peer_port": 7001, "peer_ports": [7001], "transport_port": 7001,
                "peer_host": host, "peer_hosts": [host], "transport_host": host,
            });
            json!({ "name": format!("n{node_number}"), "host": host, "side": "B", "facts": facts })
        });
        self.template_context["nodes"] = [self.template_context["node"].clone()].into_iter().chain(peers).collect();
    }

    pub fn get_path(&self, relative_path: &str) -> String {
        format!("{}/{relative_path}", self.root_path)
    }

    pub fn read_file(&self, relative_path: &str) -> String {
        fs::read_to_string(self.get_path(relative_path)).unwrap()
    }

    pub fn install_tool(&self, tool: &str) {
        symlink(STUB_TOOL_PATH, self.get_path(&format!("bin/{tool}"))).unwrap();
    }

    pub fn remove_tool(&self, tool: &str) {
        fs::remove_file(self.get_path(&format!("bin/{tool}"))).unwrap();
    }

    /// The tools that the latest script called.
    pub fn list_called_tools(&self) -> BTreeSet<String> {
        let calls = self.read_file("calls");
        let tools = calls.lines().filter_map(|call| call.split(' ').next());
        tools
            .filter(|tool| STUB_TOOL_NAMES.split_whitespace().any(|known_tool| known_tool == *tool))
            .map(Into::into)
            .collect()
    }

    /// Every host check of the runbook, by name.
    pub fn list_checks(&self) -> BTreeMap<String, HostCheck> {
        let get_shared_script = |name: &str| self.runbook.commands[name].node_script.clone().unwrap().text;
        let stop_check = HostCheck { script: get_shared_script(STOP_CHECK_NAME), expected_output: "stopped".into() };
        let mut checks = BTreeMap::from([(STOP_CHECK_NAME.to_owned(), stop_check)]);
        let tasks = self.runbook.steps.iter().flat_map(|step| &step.tasks);
        for check in tasks.flat_map(|task| task.body.list_checks()) {
            let Some(expected_output) = check.expected_output.clone().map(|source| source.text) else { continue };
            let name = check.command_name.clone().expect("a host check needs a name");
            let script = check.host_script.clone().map_or_else(|| get_shared_script(&name), |source| source.text);
            let entry = checks.entry(name.clone()).or_insert(HostCheck { script: script.clone(), expected_output });
            assert_eq!(entry.script, script, "two checks called {name} have different scripts");
        }
        checks
    }

    /// Returns the script of the action, shared command or check called `name`.
    pub fn get_script(&self, name: &str) -> String {
        let tasks = self.runbook.steps.iter().flat_map(|step| &step.tasks);
        let mut action_scripts = tasks.filter_map(|task| match &task.body {
            TaskBody::Action(action) if action.get_name() == name => action.command.node_script.as_ref(),
            _ => None,
        });
        let script = action_scripts.next().or_else(|| self.runbook.commands.get(name)?.node_script.as_ref());
        script.map_or_else(|| self.list_checks()[name].script.clone(), |source| source.text.clone())
    }

    pub fn render_template(&self, escape_mode: EscapeMode, template: &str) -> String {
        let template_context = Value::from(Serde(&self.template_context));
        self.runbook.templates.render_template(escape_mode, template, &template_context).unwrap()
    }

    fn build_shell(&self, script: &str) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", script]).current_dir(&self.root_path).env_clear();
        shell.env("ROOT", &self.root_path).env("PID", MOCK_PID.to_string()).env("HOME", self.get_path("home"));
        shell
    }

    /// Runs the setup `script` with real tools instead of stubs. `$DATA` is the data directory.
    #[track_caller]
    pub fn run_setup_script(&self, script: &str) {
        let mut shell = self.build_shell(&format!("set -e\n{script}"));
        run_command(shell.env("PATH", env!("PATH")).env("DATA", &self.data_directory)).expect_output(0, "");
    }

    /// Runs a script template with only the stub tools, of which `failing_tool` exits with an error.
    pub fn run_script(&self, template: &str, failing_tool: Option<&str>) -> CommandOutput {
        let script = REDIRECTED_PATHS.iter().fold(self.render_template(EscapeMode::Shell, template), |script, path| {
            script.replace(path, &format!("{}{path}", self.root_path))
        });
        fs::write(self.get_path("calls"), "").unwrap();
        // `kill` is built into the shell, so only a function can replace it.
        let mut shell = self.build_shell(&format!("kill() {{ echo kill \"$@\" >> \"$ROOT/calls\"; }}\n{script}"));
        shell.env("PATH", self.get_path("bin")).env("REAL_PATH", env!("PATH"));
        run_command(shell.env("FAILING_TOOL", failing_tool.unwrap_or_default()))
    }

    pub fn run_command(&self, name: &str) -> CommandOutput {
        self.run_script(&self.get_script(name), None)
    }

    #[track_caller]
    pub fn assert_output(&self, name: &str, expected_output: &str) {
        let output = self.run_command(name);
        let description = format!("{} {name}: {}{}", self.runbook.name, output.stdout, output.stderr);
        assert_eq!(
            (output.exit_code, output.stdout.lines().last().unwrap_or("")),
            (0, expected_output),
            "{description}"
        );
    }

    /// Asserts that the command `name` fails with `expected_error`, and neither stops, starts nor moves anything.
    #[track_caller]
    pub fn assert_command_rejected(&self, name: &str, expected_error: &str) {
        let (output, calls) = (self.run_command(name), self.read_file("calls"));
        assert!(
            output.exit_code != 0 && output.stderr.contains(expected_error),
            "{name}: {}{}",
            output.stdout,
            output.stderr
        );
        let mutating_prefixes = ["kill ", "mv ", "setsid ", "systemctl start", "systemctl stop"];
        assert!(!calls.lines().any(|call| mutating_prefixes.iter().any(|prefix| call.starts_with(prefix))), "{calls}");
    }

    /// Marks the host as running systemd, and puts the server process in the cgroup of `unit`.
    pub fn set_systemd_unit(&self, unit: &str) {
        self.run_setup_script(&format!("mkdir run/systemd/system; echo 0::/system.slice/{unit} > proc/$PID/cgroup"));
    }

    pub fn terminate_process(&mut self) {
        self.run_setup_script("mv proc/$PID ended");
        self.template_context["node"]["status"] = "refused".into();
    }
}
