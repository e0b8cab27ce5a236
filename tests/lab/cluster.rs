//! Starts and controls a real cluster through the scripts in this directory.

use crate::{
    pki::TestPki,
    support::{CommandOutput, QUORATE, join_path, run_command, terminal::Terminal},
};
use serde_json::Value;
use std::{fs, process::Command};

pub const LAB_SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab");
pub const NET_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/net");
pub const LAB_NAME: &str = "quorate";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LabSystem {
    OpenSearch,
    ZooKeeper,
    MongoDb,
    Etcd,
    Elasticsearch,
}

impl LabSystem {
    pub fn get_name(self) -> &'static str {
        ["opensearch", "zookeeper", "mongodb", "etcd", "elasticsearch"][self as usize]
    }

    pub fn is_search_engine(self) -> bool {
        matches!(self, Self::OpenSearch | Self::Elasticsearch)
    }

    /// Whether the server version that the environment selects can reach `scenario`.
    pub fn supports_scenario(self, scenario: &str) -> bool {
        let script_path = format!("{LAB_SOURCE_DIRECTORY}/{}", self.get_name());
        let output = run_command(Command::new(&script_path).arg("unreachable"));
        assert_eq!(output.exit_code, 0, "{script_path} unreachable: {}", output.stderr);
        !output.stdout.split_whitespace().any(|name| name == scenario)
    }

    pub fn get_url(self, node_number: usize) -> String {
        let (scheme, port) =
            [("http", 9200), ("zk", 2181), ("mongodb", 27017), ("etcd", 2379), ("http", 9200)][self as usize];
        format!("{scheme}://127.77.0.{node_number}:{port}")
    }
}

pub fn get_lab_home() -> String {
    std::env::var("LAB_HOME").unwrap_or("/opt/lab".into())
}

/// The binary under test: `$QUORATE`, or else the one that Cargo built.
pub fn get_binary_path() -> String {
    std::env::var("QUORATE").unwrap_or(QUORATE.into())
}

/// The outcome on the closing screen of an incident.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClosingOutcome {
    Recovered,
    DataOutstanding,
}

pub struct LabCluster {
    pub system: LabSystem,
    pub node_count: usize,
    /// The temporary `HOME` of commands that run on the lab's hosts.
    pub home_directory: tempfile::TempDir,
    /// Set if the nodes require TLS.
    pub pki: Option<TestPki>,
}

impl LabCluster {
    pub fn start_healthy(system: LabSystem, node_count: usize) -> Self {
        Self::start_with_pki(system, node_count, None)
    }

    pub fn start_with_pki(system: LabSystem, node_count: usize, pki: Option<TestPki>) -> Self {
        Self::start_cluster(system, node_count, pki, "healthy")
    }

    /// Starts a healthy cluster that already has the settings that `scenario` needs.
    pub fn start_for_scenario(system: LabSystem, node_count: usize, scenario: &str) -> Self {
        Self::start_cluster(system, node_count, None, scenario)
    }

    fn start_cluster(system: LabSystem, node_count: usize, pki: Option<TestPki>, planned_scenario: &str) -> Self {
        let cluster = Self { system, node_count, home_directory: tempfile::tempdir().unwrap(), pki };
        cluster.run_script(&["up", &node_count.to_string(), planned_scenario]);
        cluster
    }

    pub fn start_in_state(system: LabSystem, node_count: usize, scenario: &str) -> Self {
        for _ in 0..3 {
            let cluster = Self::start_for_scenario(system, node_count, scenario);
            cluster.run_script(&["scenario", scenario]);
            // Retry if OpenSearch has rebuilt the diverged replica, which happens intermittently.
            if scenario != "diverged-replica" || cluster.list_local_orders(1) != cluster.list_local_orders(2) {
                return cluster;
            }
        }
        panic!("scenario {scenario}: the server rebuilt the diverged replica in all 3 attempts");
    }

    fn get_pki_variable(&self) -> Option<(&str, String)> {
        self.pki.as_ref().map(|pki| ("PKI", pki.get_path("")))
    }

    fn build_script_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(format!("{LAB_SOURCE_DIRECTORY}/{}", self.system.get_name()));
        // The servers inherit stdout and would keep a pipe open, so discard it.
        command.args(arguments).env("LAB", LAB_NAME).envs(self.get_pki_variable()).stdout(std::process::Stdio::null());
        command
    }

    pub fn run_script(&self, arguments: &[&str]) {
        assert!(
            self.build_script_command(arguments).status().unwrap().success(),
            "{} {arguments:?}",
            self.system.get_name()
        );
    }

    pub fn run_net_script(&self, arguments: &[&str]) -> CommandOutput {
        run_command(Command::new(NET_SCRIPT).arg(LAB_NAME).args(arguments).env("HOME", self.home_directory.path()))
    }

    pub fn get_node_directory(&self, node_number: usize) -> String {
        match self.system {
            LabSystem::OpenSearch | LabSystem::Elasticsearch => {
                format!("{}/run/{LAB_NAME}/node-{node_number}", get_lab_home())
            }
            LabSystem::ZooKeeper | LabSystem::Etcd => format!("{}/{LAB_NAME}/node-{node_number}", get_lab_home()),
            LabSystem::MongoDb => format!("{}/run/{LAB_NAME}/{node_number}", get_lab_home()),
        }
    }

    pub fn get_python_path(&self) -> String {
        if self.system == LabSystem::MongoDb {
            format!("{}/mongodb/bin/python", get_lab_home())
        } else {
            "/usr/bin/python3".into()
        }
    }

    /// Returns the command line that runs `tests/lab/client` with `subcommand` against `node`.
    pub fn format_client_command(&self, node_number: usize, subcommand: &str) -> String {
        format!(
            "{} {LAB_SOURCE_DIRECTORY}/client {} 127.77.0.{node_number} {subcommand}",
            self.get_python_path(),
            self.system.get_name()
        )
    }

    /// Runs `command` on `node` (a name as the TUI shows it), or on the operator's host if `None`. Returns stdout.
    pub fn run_shell(&self, node_name: Option<&str>, command: &str) -> String {
        let output_path = self.home_directory.path().join("output");
        let output_file = std::fs::File::create(&output_path).unwrap();
        let host = node_name.map_or("ops", |name| {
            name.trim_start_matches("node-").trim_start_matches('n').trim_start_matches("127.77.0.")
        });
        let mut shell = Command::new(NET_SCRIPT);
        shell
            .args([LAB_NAME, "run", host, "bash", "-c", command])
            .env(
                "PATH",
                format!("{}:{}", std::path::Path::new(&get_binary_path()).parent().unwrap().display(), env!("PATH")),
            )
            .env("HOME", self.home_directory.path())
            .envs(self.get_pki_variable())
            .stdout(output_file)
            .stderr(std::process::Stdio::null())
            .status()
            .unwrap();
        std::fs::read_to_string(output_path).unwrap()
    }

    pub fn send_request(&self, node_number: usize, method: &str, path: &str, body: &str) -> Value {
        let curl_arguments = [
            "run",
            "ops",
            "curl",
            "-s",
            "-m",
            "10",
            "--noproxy",
            "*",
            "-H",
            "Content-Type: application/json",
            "-X",
            method,
        ];
        let url = format!("{}/{path}", self.system.get_url(node_number));
        let body = if body.is_empty() { vec![] } else { vec!["--data-binary", body] };
        serde_json::from_str(&self.run_net_script(&[&curl_arguments[..], &[&url], &body].concat()).stdout)
            .unwrap_or_default()
    }

    pub fn get_json(&self, node_number: usize, path: &str) -> Value {
        self.send_request(node_number, "GET", path, "")
    }

    /// Runs quorate on the operator's host with `arguments`, followed by every node's URL and any TLS options.
    pub fn run_against_nodes(&self, arguments: &[&str]) -> CommandOutput {
        let urls: Vec<String> = (1..=self.node_count).map(|node_number| self.system.get_url(node_number)).collect();
        let trailing_arguments =
            [urls, self.pki.iter().flat_map(|pki| pki.build_tls_options("client")).collect()].concat();
        self.run_on_operator_host(
            &[arguments, &trailing_arguments.iter().map(String::as_str).collect::<Vec<_>>()].concat(),
        )
    }

    pub fn run_on_operator_host(&self, arguments: &[&str]) -> CommandOutput {
        self.run_net_script(&[&["run", "ops", &get_binary_path()], arguments].concat())
    }

    pub fn assert_equal_by_content(&self) {
        self.run_against_nodes(&["diagnose", "--deep", "--timeout", "10s"]).expect_output(0, "HEALTHY");
    }

    pub fn get_diagnosis(&self) -> Value {
        self.run_against_nodes(&["diagnose", "--json"]).parse_json()
    }

    pub fn get_incident_directory(&self) -> String {
        join_path(&self.home_directory, "incident")
    }

    pub fn start_executing_incident(&self) -> Terminal {
        self.start_incident_with_commands("")
    }

    /// Starts `run --execute` with a cluster file whose `[commands]` table also has the lines `commands`.
    pub fn start_incident_with_commands(&self, commands: &str) -> Terminal {
        self.spawn_quorate(&[
            "run",
            "--cluster",
            &self.write_cluster_file(commands),
            "--execute",
            "--timeout",
            "5s",
            "--dir",
            &self.get_incident_directory(),
        ])
    }

    /// Writes a cluster file for the lab's hosts, with `extra_commands` in its `[commands]` table. Returns its path.
    pub fn write_cluster_file(&self, extra_commands: &str) -> String {
        let format_node = |node_number| {
            format!(
                "[[nodes]]\nname = 'node-{node_number}'\nurl = '{}'\nvars = {{ number = '{node_number}' }}\n",
                self.system.get_url(node_number)
            )
        };
        let (cluster_path, node_sections) = (
            join_path(&self.home_directory, "quorate.toml"),
            (1..=self.node_count).map(format_node).collect::<String>(),
        );
        let commands =
            format!("[commands]\nheal = {{ local = \"'{NET_SCRIPT}' {LAB_NAME} heal\" }}\n{extra_commands}\n");
        let connect_section = self.pki.as_ref().map(|pki| {
            format!(
                "[connect]\nca = '{}'\ncert = '{}'\nkey = '{}'\n",
                pki.get_path("ca.pem"),
                pki.get_path("client.pem"),
                pki.get_path("client.key")
            )
        });
        let commands = connect_section.unwrap_or_default() + &commands;
        fs::write(
            &cluster_path,
            format!("exec = \"'{NET_SCRIPT}' {LAB_NAME} run {{{{ vars.number }}}}\"\n{commands}{node_sections}"),
        )
        .unwrap();
        cluster_path
    }

    pub fn start_read_only_incident(&self, node_number: usize) -> Terminal {
        self.spawn_quorate(&["run", &self.system.get_url(node_number), "--dir", &self.get_incident_directory()])
    }

    pub fn follow_runbook(&self, terminal: &mut Terminal, expected_text: &str) {
        terminal.follow_runbook(expected_text, |node_number, command| self.run_shell(node_number, command));
    }

    /// Runs the runbook to completion, with no override and without accepting outstanding data.
    /// Returns the outcome on the closing screen, and panics if it is not a recovery.
    pub fn finish_incident(&self, mut terminal: Terminal) -> ClosingOutcome {
        self.follow_runbook(&mut terminal, "The incident is over: ");
        let screen = terminal.read_screen();
        let outcome = if screen.contains("The incident is over: recovered") {
            ClosingOutcome::Recovered
        } else if screen.contains("The incident is over: service restored") {
            ClosingOutcome::DataOutstanding
        } else {
            panic!("the incident closed without a recovery:\n{screen}")
        };
        terminal.wait_for_text("Evidence archive");
        terminal.send_keys("q");
        assert_eq!(terminal.wait_for_exit(), 0);
        assert!(
            !fs::read_to_string(format!("{}/journal.jsonl", self.get_incident_directory()))
                .unwrap()
                .contains("overridden")
        );
        outcome
    }

    pub fn spawn_quorate(&self, arguments: &[&str]) -> Terminal {
        Terminal::spawn_process(
            &[&[NET_SCRIPT, LAB_NAME, "run", "ops", &get_binary_path()], arguments].concat(),
            &[("HOME", self.home_directory.path().to_str().unwrap())],
        )
    }

    /// Returns the documents in the replica of `orders` on `node`, read from OpenSearch directly, not through quorate.
    pub fn list_local_orders(&self, node_number: usize) -> Vec<Value> {
        let reply = self.get_json(
            node_number,
            "orders/_search?preference=_only_local&size=1000&sort=_id&filter_path=hits.hits._id,hits.hits._source",
        );
        reply["hits"]["hits"].as_array().unwrap_or_else(|| panic!("node-{node_number}: {reply}")).clone()
    }
}

impl Drop for LabCluster {
    fn drop(&mut self) {
        for node_number in (1..=self.node_count).filter(|_| std::thread::panicking()) {
            let tail_command = format!(
                "tail -v -n 6 {0}/*.log {0}/logs/*.log 2>/dev/null | cut -c -400",
                self.get_node_directory(node_number)
            );
            let _ = Command::new("sh").args(["-c", &tail_command]).status();
        }
        let _ = self.build_script_command(&["down"]).status();
    }
}
