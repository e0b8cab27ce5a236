//! Salvage and restore of znodes, with the real binary and real standalone servers on loopback.

use crate::support::{create_temp_directory, join_path, run_command, run_quorate};
use itertools::Itertools;
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    fs,
    net::TcpListener,
    process::{Child, Command, Stdio},
};

/// Prepended to each script. Waits for a connection to the server whose address is `sys.argv[1]`.
const SCRIPT_PRELUDE: &str = "
import atexit, json, sys, kazoo.client, kazoo.security as security
zk = kazoo.client.KazooClient(sys.argv[1], connection_retry={'max_tries': -1, 'max_delay': 1})
zk.start(120)
atexit.register(zk.stop)
def commit(*operations):
    transaction = zk.transaction()
    for name, *arguments in operations: getattr(transaction, name)(*arguments)
    assert not any(isinstance(result, Exception) for result in transaction.commit())
";

struct StandaloneZkServer {
    process: Child,
    address: String,
    temp_directory: tempfile::TempDir,
}

impl StandaloneZkServer {
    /// Starts a server on a copy of the data directory of `origin`, or empty if `None`. A `port` of 0 is ephemeral.
    fn start_server(source_server: Option<&Self>, port: u16) -> Self {
        let (temp_directory, address) =
            (create_temp_directory(), TcpListener::bind(("127.0.0.1", port)).unwrap().local_addr().unwrap());
        let (data_directory, config_path) = (join_path(&temp_directory, "data"), join_path(&temp_directory, "zoo.cfg"));
        if let Some(source_server) = source_server {
            assert_eq!(
                run_command(Command::new("cp").args([
                    "-r",
                    &join_path(&source_server.temp_directory, "data"),
                    &data_directory
                ]))
                .exit_code,
                0
            );
        }
        let config = format!(
            "tickTime=2000\ndataDir={data_directory}\nclientPortAddress=127.0.0.1\nclientPort={}\n\
            preAllocSize=1024\n4lw.commands.whitelist=*\nadmin.enableServer=false\nenforceQuota=true\n",
            address.port()
        );
        fs::write(&config_path, config).unwrap();
        let process = Command::new("java")
            .args(["-Xmx96m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", &crate::zookeeper::get_classpath()])
            .args(["org.apache.zookeeper.server.ZooKeeperServerMain", &config_path])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { process, address: address.to_string(), temp_directory }
    }

    fn run_script(&self, script: &str) -> String {
        let program = format!("{SCRIPT_PRELUDE}{script}");
        let output = run_command(Command::new("/usr/bin/python3").args(["-c", &program, &self.address]));
        assert_eq!(output.exit_code, 0, "{}", output.stderr);
        output.stdout
    }
}

impl Drop for StandaloneZkServer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

const SHARED_SCRIPT: &str = "
for path in '/pending/job /done /plain /contested /protected /limited'.split(): zk.create(path, makepath=True)
zk.create('/zookeeper/quota/limited/zookeeper_limits', b'count=-1,bytes=-1=;countHardLimit=3', makepath=True)
zk.create('/zookeeper/quota/limited/zookeeper_stats', b'count=0,bytes=0')
";

const LOSER_SCRIPT: &str = "
commit(('delete', '/pending/job'), ('create', '/done/job'))
zk.create('/pending/next')
zk.create('/contested/key')
zk.set_acls('/protected', security.READ_ACL_UNSAFE)
zk.create('/zookeeper/quota/plain/zookeeper_limits', b'count=9999,bytes=-1', makepath=True)
zk.create('/zookeeper/quota/plain/zookeeper_stats', b'count=0,bytes=0')
for name in 'ab': zk.create('/limited/' + name)
zk.create('/plain/null', None)
zk.create('/plain/empty', b'')
zk.create('/plain/binary', bytes([255, 0]), security.READ_ACL_UNSAFE)
zk.create('/plain/large', bytes(1000000))
commit(('create', '/plain/parent'), ('create', '/plain/parent/child'))
zk.create(zk.create('/plain/item-', sequence=True) + '/child')
for result in [zk.create_async(f'/plain/bulk-{index}', b'x') for index in range(1200)]: result.get()
";

const WINNER_SCRIPT: &str = "
zk.create('/contested/key'); zk.delete('/contested/key')
zk.set('/protected', b'winner')
zk.create('/limited/winner')
";

const DUMP_SCRIPT: &str = "
def describe(path):
    data = zk.get(path)[0]
    return [data if data is None else data[:2].hex(), len(data or b''), zk.get_acls(path)[0][0].perms]
children = {path: sorted(zk.get_children(path)) for path in ['/done', '/contested', '/limited', '/plain/parent']}
values = {name: describe('/plain/' + name) for name in ['null', 'empty', 'binary', 'large']}
print(json.dumps({'children': children, 'values': values, 'plain_count': len(zk.get_children('/plain'))}))
";

#[test]
#[ignore = "needs the lab"]
fn restores_only_proven_znodes_and_only_into_winner() {
    let winner = StandaloneZkServer::start_server(None, 0);
    winner.run_script(SHARED_SCRIPT);
    let loser = StandaloneZkServer::start_server(Some(&winner), 0);
    winner.run_script(WINNER_SCRIPT);
    loser.run_script(LOSER_SCRIPT);

    let output_directory = create_temp_directory();
    let (results_directory, target) =
        (join_path(&output_directory, "rescue"), format!("zk://{}?admin=off", winner.address));
    let combined_target = format!("zk://{},{}?admin=off", loser.address, winner.address);
    let arguments = ["--timeout", "10s", "--keep", &winner.address, "--dir", &results_directory, "--json"];
    let report = run_quorate(&[&["salvage", &combined_target], &arguments[..]].concat())
        .expect_output(1, "salvages")
        .parse_json();
    assert_eq!(report["complete"], true, "{report}");
    let salvage_directory =
        format!("{results_directory}/salvage/{}", report["salvages"][0]["folder"].as_str().unwrap());
    let differences: BTreeMap<String, Value> = fs::read_to_string(format!("{salvage_directory}/differences.jsonl"))
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .map(|line| (line["key"].as_str().unwrap().to_owned(), line))
        .collect();
    for (key, expected_reason) in [("/done/job", "may also have deleted"), ("/contested/key", "deleted it")] {
        let line = &differences[key];
        assert!(line["held"].as_str().is_some_and(|reason| reason.contains(expected_reason)), "{line}");
    }
    assert_eq!(differences["/protected"]["cause"], "undecided");
    assert_eq!(differences["/plain"]["dataset"], "catalog:quota");

    let run_restore = || run_quorate(&["restore", &salvage_directory, "--to", &target, "--timeout", "10s"]);
    let restore_output = run_restore();
    assert_eq!(restore_output.exit_code, 1, "{}{}", restore_output.stdout, restore_output.stderr);
    let expected = json!({
        "children": { "/done": [], "/contested": [], "/limited": ["a", "winner"], "/plain/parent": ["child"] },
        "values": { "null": [null, 0, 31], "empty": ["", 0, 31], "binary": ["ff00", 2, 1], "large": ["0000", 1_000_000, 31] },
        "plain_count": 1205,
    });
    assert_eq!(serde_json::from_str::<Value>(&winner.run_script(DUMP_SCRIPT)).unwrap(), expected);

    let port = winner.address.rsplit(':').next().unwrap().parse().unwrap();
    drop((winner, loser));
    let unrelated_server = StandaloneZkServer::start_server(None, port);
    unrelated_server.run_script(SHARED_SCRIPT);
    run_restore().expect_output(64, "its cluster id is");
    let children = unrelated_server.run_script("print(*zk.get_children('/plain'))");
    assert_eq!(children.split_whitespace().collect_vec(), [""; 0]);
}
