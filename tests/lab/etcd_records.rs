//! Salvage and restore with the real binary, between real one-member etcd clusters on loopback ports.

use crate::support::{CommandOutput, QUORATE, create_temp_directory, join_path, run_command, run_quorate};
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};
use tempfile::TempDir;

fn create_command(program: &str) -> Command {
    let mut command = Command::new(format!("{}/{program}", crate::etcd::get_bin_directory()));
    command.env_clear();
    command
}

fn find_free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// The cluster id and member id derive from `token` and this URL. A one-member cluster never connects to it.
const ADVERTISED_PEER_URL: &str = "http://127.0.0.1:1";

fn list_identity_flags(name: &str, cluster_token: &str) -> [String; 4] {
    [
        format!("--name={name}"),
        format!("--initial-cluster-token={cluster_token}"),
        format!("--initial-cluster={name}={ADVERTISED_PEER_URL}"),
        format!("--initial-advertise-peer-urls={ADVERTISED_PEER_URL}"),
    ]
}

struct EtcdServer {
    process: Child,
    address: String,
    temp_directory: TempDir,
}

impl EtcdServer {
    fn start_in_directory(
        temp_directory: TempDir,
        name: &str,
        cluster_token: &str,
        address: String,
        flags: &[&str],
    ) -> Self {
        let process = create_command("etcd")
            .args(list_identity_flags(name, cluster_token))
            .args(["--data-dir", &join_path(&temp_directory, "data")])
            .args(["listen", "advertise"].map(|flag| format!("--{flag}-client-urls=http://{address}")))
            .arg(format!("--listen-peer-urls=http://{}", find_free_address()))
            .args(flags)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let server = Self { process, address, temp_directory };
        let deadline = Instant::now() + Duration::from_secs(60);
        while server.try_post_request("kv/range", json!({ "key": "AA==" })).is_none() {
            assert!(Instant::now() < deadline, "etcd member {name} did not start within 60 s");
            std::thread::sleep(Duration::from_millis(100));
        }
        server
    }

    fn start_member(name: &str) -> Self {
        Self::start_in_directory(create_temp_directory(), name, name, find_free_address(), &[])
    }

    /// Starts a cluster with a different cluster id from a snapshot of `self`.
    fn start_loser_from_snapshot(&self, flags: &[&str]) -> Self {
        let temp_directory = create_temp_directory();
        let snapshot_path = join_path(&temp_directory, "snapshot");
        self.run_etcdctl(&format!("snapshot save {snapshot_path}"));
        let mut command = create_command("etcdutl");
        if !fs::exists(command.get_program()).unwrap() {
            command = create_command("etcdctl");
        }
        command.args(["snapshot", "restore", &snapshot_path, "--data-dir", &join_path(&temp_directory, "data")]);
        run_command(command.args(list_identity_flags("loser", "loser"))).expect_output(0, "");
        Self::start_in_directory(temp_directory, "loser", "loser", find_free_address(), flags)
    }

    /// Stops the server and returns the parent of its data directory.
    fn stop_member(mut self) -> TempDir {
        std::mem::replace(&mut self.temp_directory, create_temp_directory())
    }

    fn run_etcdctl(&self, arguments: &str) -> String {
        let options = ["--command-timeout=60s", "--dial-timeout=60s", "--endpoints", &self.address];
        run_command(create_command("etcdctl").args(options).args(arguments.split(' '))).expect_output(0, "").stdout
    }

    fn try_post_request(&self, endpoint: &str, body: Value) -> Option<Value> {
        let (mut stream, body, mut response) =
            (TcpStream::connect(&self.address).ok()?, body.to_string(), String::new());
        let request = format!("POST /v3/{endpoint} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut response)).ok()?;
        let (response_head, body) = response.split_once("\r\n\r\n")?;
        response_head.contains(" 200 ").then(|| serde_json::from_str(body).unwrap())
    }

    /// Applies the puts and deletes in one revision.
    fn commit_transaction(&self, puts: &[(&str, &str)], deletes: &[&str]) {
        let encode_base64 = |text: &str| BASE64_STANDARD.encode(text);
        let puts = puts
            .iter()
            .map(|(key, value)| json!({ "request_put": { "key": encode_base64(key), "value": encode_base64(value) } }));
        let deletes = deletes.iter().map(|key| json!({ "request_delete_range": { "key": encode_base64(key) } }));
        self.try_post_request("kv/txn", json!({ "success": puts.chain(deletes).collect::<Value>() })).unwrap();
    }

    fn put_key(&self, key: &str, value: &str) {
        self.commit_transaction(&[(key, value)], &[]);
    }

    fn put_keys(&self, prefix: &str, key_count: usize, value: &str) {
        (0..key_count).for_each(|index| self.put_key(&format!("{prefix}{index:04}"), value));
    }

    fn list_keys(&self, prefix: &str) -> Vec<String> {
        self.run_etcdctl(&format!("get --prefix --keys-only {prefix}")).split_whitespace().map(Into::into).collect()
    }

    fn grant_lease(&self, ttl_seconds: u32) -> String {
        self.run_etcdctl(&format!("lease grant {ttl_seconds}")).split(' ').nth(1).unwrap().into()
    }

    fn compact_history(&self) {
        let response = self.try_post_request("kv/range", json!({ "key": "AA==" })).unwrap();
        self.run_etcdctl(&format!("compact --physical {}", response["header"]["revision"].as_str().unwrap()));
    }

    fn get_url(&self) -> String {
        format!("etcd://{}", self.address)
    }
}

impl Drop for EtcdServer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

struct EtcdSalvageRun {
    output_directory: TempDir,
    summary: Value,
}

impl EtcdSalvageRun {
    fn new(loser: &EtcdServer, winner: &EtcdServer, options: &[&str]) -> Self {
        let output_directory = tempfile::tempdir().unwrap();
        let (targets, output_path) = ([loser.get_url(), winner.get_url()], join_path(&output_directory, ""));
        let arguments = ["salvage", "--json", "--keep", "winner", "--dir", &output_path, &targets[0], &targets[1]];
        let output = run_quorate(&[&arguments, options].concat()).parse_json();
        assert!(output["salvages"][0].is_object(), "{output}");
        Self { output_directory, summary: output["salvages"][0].clone() }
    }

    fn get_path(&self, file_name: &str) -> String {
        join_path(&self.output_directory, &format!("salvage/loser-vs-winner/{file_name}"))
    }

    fn read_differences(&self) -> BTreeMap<String, Value> {
        let text = fs::read_to_string(self.get_path("differences.jsonl")).unwrap();
        let differences = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        differences.map(|difference| (difference["key"].as_str().unwrap().into(), difference)).collect()
    }

    fn list_restorable_keys(&self) -> Vec<String> {
        self.read_differences()
            .into_iter()
            .filter(|(_, difference)| difference["restore"] == true)
            .map(|(key, _)| key)
            .collect()
    }

    fn restore_into_target(&self, target: &EtcdServer) -> CommandOutput {
        run_quorate(&["restore", &self.get_path(""), "--to", &target.get_url()])
    }
}

#[test]
#[ignore = "needs the lab"]
fn preserves_winner_deletes_when_loser_is_from_snapshot() {
    let winner = EtcdServer::start_member("winner");
    winner.put_keys("/old/", 11, "shared");
    winner.put_key("/kept", "shared");
    let loser = winner.start_loser_from_snapshot(&[]);
    winner.run_etcdctl("del --prefix /old/");
    loser.put_key("/new", "loser");
    let salvage = EtcdSalvageRun::new(&loser, &winner, &[]);
    assert_eq!(salvage.summary["gaps"], json!([]));
    assert_eq!(salvage.read_differences()["/old/0003"]["cause"], "deleted-on-winner");
    assert_eq!(salvage.list_restorable_keys(), ["/new"]);

    // The range delete is now at the compact revision, so a watch no longer returns it.
    winner.compact_history();
    assert!(EtcdSalvageRun::new(&loser, &winner, &[]).list_restorable_keys().iter().all(|key| key == "/new"));
    salvage.restore_into_target(&winner).expect_output(0, "1 restored");
    assert_eq!(winner.list_keys("/"), ["/kept", "/new"]);
}

#[test]
#[ignore = "needs the lab"]
fn withholds_keys_when_compaction_hides_delete() {
    let winner = EtcdServer::start_member("winner");
    winner.commit_transaction(&[("/a", "shared"), ("/b", "shared")], &[]);
    winner.put_key("/source", "shared");
    winner.put_key("/kept", "shared");
    let loser = winner.start_loser_from_snapshot(&[]);
    loser.commit_transaction(&[], &["/a"]);
    loser.commit_transaction(&[("/moved", "shared")], &["/source"]);
    loser.compact_history();
    loser.put_key("/both", "loser");
    loser.put_key("/late", "loser");
    winner.commit_transaction(&[("/both", "winner")], &["/b"]);
    winner.commit_transaction(&[], &["/both"]);
    // The winner's log is complete, but compaction removed part of the loser's transaction that created /moved.
    assert_eq!(EtcdSalvageRun::new(&loser, &winner, &[]).list_restorable_keys(), ["/late"]);

    winner.compact_history();
    let salvage = EtcdSalvageRun::new(&loser, &winner, &[]);
    assert_eq!(salvage.list_restorable_keys(), [""; 0]);
    let differences = salvage.read_differences();
    for key in ["/a", "/source"] {
        let cause = differences[key]["cause"].as_str().unwrap();
        assert!(["undecided", "deleted-on-loser"].contains(&cause), "{key} has the unexpected cause {cause}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn accounts_for_transactions_leases_and_catalog_objects() {
    let winner = EtcdServer::start_member("winner");
    winner.put_key("/in/source", "shared");
    let shared_lease_id = winner.grant_lease(3600);
    winner.run_etcdctl(&format!("put /in/expired shared --lease {shared_lease_id}"));
    winner.run_etcdctl("role add shared");
    let loser = winner.start_loser_from_snapshot(&["--max-txn-ops=200"]);
    // Simulate a lease expiry, which etcd implements as a revocation by the leader.
    winner.run_etcdctl(&format!("lease revoke {shared_lease_id}"));
    loser.commit_transaction(&[("/in/moved", "shared")], &["/in/source"]);
    loser.commit_transaction(&[("/in/pair", "1"), ("/out/pair", "1")], &[]);
    let large_transaction_keys = (0..150).map(|index| format!("/large/{index:03}")).collect_vec();
    loser.commit_transaction(&large_transaction_keys.iter().map(|key| (key.as_str(), "1")).collect_vec(), &[]);
    loser.put_key("/in/single", "");
    let loser_lease_id = loser.grant_lease(1800);
    loser.run_etcdctl(&format!("put /in/lock 1 --lease {loser_lease_id}"));
    loser.run_etcdctl("role add reader");
    loser.run_etcdctl("role grant-permission reader read /in/ --prefix");

    assert_eq!(EtcdSalvageRun::new(&loser, &winner, &["--only", "/in/"]).list_restorable_keys(), ["/in/single"]);
    let salvage = EtcdSalvageRun::new(&loser, &winner, &[]);
    assert_eq!(salvage.summary["gaps"], json!([]));
    let differences = salvage.read_differences();
    assert_eq!(differences["/in/expired"]["cause"], "deleted-on-winner");
    assert_eq!(differences[&loser_lease_id]["dataset"], "catalog:lease");
    assert!(differences["reader"]["loser"].to_string().contains(r#""key_text":"/in/""#));
    assert!(!differences.contains_key("shared"));
    salvage
        .restore_into_target(&winner)
        .expect_output(1, "150 rejected by the server")
        .expect_output(1, "too many operations");
    assert_eq!(winner.list_keys("/"), ["/in/pair", "/in/single", "/in/source", "/out/pair"]);

    loser.run_etcdctl("user add app:password");
    let salvage = EtcdSalvageRun::new(&loser, &winner, &[]);
    assert_eq!(salvage.read_differences()["app"]["dataset"], "catalog:user");
    assert!(salvage.summary["gaps"].to_string().contains("password"), "{}", salvage.summary);
}

#[test]
#[ignore = "needs the lab"]
fn verifies_restore_target_and_input_and_skips_rejected_key() {
    let winner = EtcdServer::start_member("winner");
    winner.put_key("/shared", "1");
    let loser = winner.start_loser_from_snapshot(&["--max-request-bytes=4000000"]);
    loser.put_keys("/app/a", 20, "1");
    loser.put_key("/app/big", &"x".repeat(1_700_000));
    loser.put_key("/app/bigger", &"x".repeat(2_500_000));
    loser.put_keys("/app/small", 100, "1");
    let salvage = EtcdSalvageRun::new(&loser, &winner, &[]);

    let address = winner.address.clone();
    let winner_directory = winner.stop_member();
    let unrelated_server =
        EtcdServer::start_in_directory(create_temp_directory(), "winner", "unrelated", address.clone(), &[]);
    salvage.restore_into_target(&unrelated_server).expect_output(64, "its cluster id is");
    assert_eq!(unrelated_server.list_keys("/"), [""; 0]);
    drop(unrelated_server);
    let winner = EtcdServer::start_in_directory(winner_directory, "winner", "winner", address, &[]);

    let differences_path = salvage.get_path("differences.jsonl");
    let original_text = fs::read_to_string(&differences_path).unwrap();
    let truncated_text = original_text.split_inclusive('\n').take(12).collect();
    for damaged_content in [truncated_text, String::new(), original_text.replacen("MQ==", "Mg==", 1)] {
        fs::write(&differences_path, damaged_content).unwrap();
        salvage.restore_into_target(&winner).expect_output(65, "differences.jsonl");
    }
    assert_eq!(winner.list_keys("/"), ["/shared"]);
    fs::write(&differences_path, original_text).unwrap();

    winner.put_key("/app/small0050", "winner");
    salvage
        .restore_into_target(&winner)
        .expect_output(1, "119 restored")
        .expect_output(1, "/app/big: etcdserver: request is too large");
    assert_eq!(winner.list_keys("/app/").len(), 120);
    assert_eq!(winner.run_etcdctl("get --print-value-only /app/small0050"), "winner\n");
    winner.run_etcdctl("del /app/a0000");
    salvage.restore_into_target(&winner).expect_output(1, "2 rejected by the server");
    assert_eq!(winner.list_keys("/app/").len(), 119);
}

#[test]
#[ignore = "needs the lab"]
fn salvages_watch_response_larger_than_peak_memory() {
    let winner = EtcdServer::start_member("winner");
    let loser = winner.start_loser_from_snapshot(&[]);
    let large_value = "x".repeat(120_000);
    for index in 0..1000 {
        loser.run_etcdctl(&format!("put /large/{index:04} {large_value}"));
    }
    loser.put_keys("/small/", 1100, "1");
    let output_directory = tempfile::tempdir().unwrap();
    let memory_script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); \
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)";
    let output = run_command(
        Command::new("/usr/bin/python3")
            .args(["-c", memory_script, QUORATE, "salvage", "--json", "--timeout", "10s", "--keep", "winner"])
            .args(["--dir", &join_path(&output_directory, ""), &loser.get_url(), &winner.get_url()]),
    );
    let salvage_report = output.parse_json();
    assert!(
        salvage_report["complete"] == true && salvage_report["salvages"][0]["counts"]["restorable"] == 2100,
        "{salvage_report}"
    );
    let peak_kib: usize = output.stderr.lines().last().unwrap().parse().unwrap();
    assert!(peak_kib * 1024 < 1000 * large_value.len(), "peak resident memory was {peak_kib} KiB");
}

#[test]
#[ignore = "needs the lab"]
fn reports_single_members_with_equal_ids_as_competing_leaders() {
    let servers = [(); 2].map(|()| EtcdServer::start_member("default"));
    let urls = servers.each_ref().map(EtcdServer::get_url);
    run_quorate(&["diagnose", &urls[0], &urls[1]]).expect_output(2, "each act as leader");
    run_quorate(&["diagnose", &urls[0], &urls[0].replace("127.0.0.1", "localhost")]).expect_output(0, "HEALTHY");
}
