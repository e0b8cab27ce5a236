//! Tests salvage and restore on real one-member MongoDB replica sets, forked by copying the data directory.

use crate::{
    cluster::get_lab_home,
    mongodb::{get_bin_directory, get_script_path},
    support::{CommandOutput, join_path, run_command, run_quorate},
};
use serde_json::Value;
use std::{
    collections::BTreeMap,
    fs,
    net::TcpListener,
    process::{Child, Command, Stdio},
};
use tempfile::TempDir;

const PYTHON_PRELUDE: &str = "import datetime, pymongo, sys, time
from bson import Decimal128, Int64, Timestamp
client = pymongo.MongoClient('127.0.0.1', int(sys.argv[1]), directConnection=True, w='majority')
admin, shop = client.admin, client.shop
def wait_until(predicate):
    deadline = time.time() + 120
    while not predicate():
        assert time.time() < deadline
        time.sleep(.1)
def wait_for_primary(): wait_until(lambda: admin.command('isMaster')['ismaster'] and admin.system.keys.count_documents({}) == 2)
def run_transaction(body):
    with client.start_session() as session: session.with_transaction(body)
";

struct MongoServer {
    process: Child,
    port: u16,
    data_directory: TempDir,
}

impl MongoServer {
    fn start_member(data_directory: TempDir, arguments: &[&str]) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let process = Command::new(format!("{}/mongod", get_bin_directory()))
            .args(["--replSet", "rs0", "--bind_ip", "127.0.0.1", "--nounixsocket", "--oplogSize", "128"])
            // A smaller cache sometimes evicts a transaction that spans two oplog entries.
            .args(["--wiredTigerCacheSizeGB", "1", "--port", &port.to_string(), "--dbpath"])
            .arg(data_directory.path())
            .args(arguments)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { process, port, data_directory }
    }

    fn initiate_replica_set(arguments: &[&str]) -> Self {
        let server = Self::start_member(tempfile::tempdir().unwrap(), arguments);
        server
            .run_python("admin.command('replSetInitiate'); wait_until(lambda: admin.command('isMaster')['ismaster'])");
        server
    }

    /// Starts a member on a copy of this data directory, and forces it into a separate replica set with the same id.
    fn fork_member(&self) -> Self {
        let cloned_directory = tempfile::tempdir().unwrap();
        self.run_python("wait_for_primary(); admin.command('fsync', lock=True)");
        run_command(Command::new("cp").arg("-rT").args([self.data_directory.path(), cloned_directory.path()]))
            .expect_output(0, "");
        self.run_python("admin.command('fsyncUnlock')");
        let server = Self::start_member(cloned_directory, &[]);
        server.run_python(
            "wait_until(lambda: admin.command('isMaster').get('info', '').startswith('Does not have a valid') and admin.command('replSetGetConfig', check=False)['ok'])
config = admin.command('replSetGetConfig')['config']
config['members'][0]['host'] = '127.0.0.1:' + sys.argv[1]
admin.command('replSetReconfig', config, force=True)
wait_for_primary()",
        );
        server
    }

    fn get_url(&self) -> String {
        format!("mongodb://127.0.0.1:{}", self.port)
    }

    fn run_python(&self, script: &str) -> String {
        let mut python_command = Command::new(get_script_path());
        python_command.args(["python", "-c", &format!("{PYTHON_PRELUDE}{script}"), &self.port.to_string()]);
        run_command(&mut python_command).expect_output(0, "").stdout.trim().into()
    }

    fn list_ids(&self, collection: &str) -> String {
        self.run_python(&format!("print(*sorted(str(document['_id']) for document in client.{collection}.find()))"))
    }
}

impl Drop for MongoServer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

struct MongoSalvageRun {
    output_directory: TempDir,
    command_output: CommandOutput,
}

impl MongoSalvageRun {
    #[track_caller]
    fn run_salvage(loser: &MongoServer, winner: &MongoServer, expected_exit_code: i32) -> Self {
        let (output_directory, winner_address) = (tempfile::tempdir().unwrap(), format!("127.0.0.1:{}", winner.port));
        let output_path = join_path(&output_directory, "");
        let command_output = run_quorate(&[
            "salvage",
            &loser.get_url(),
            &winner.get_url(),
            "--keep",
            &winner_address,
            "--dir",
            &output_path,
            "--json",
        ]);
        Self { output_directory, command_output: command_output.expect_output(expected_exit_code, "") }
    }

    fn get_salvage_directory(&self) -> String {
        let directory_name = self.command_output.parse_json()["salvages"][0]["folder"].as_str().unwrap().to_owned();
        join_path(&self.output_directory, &format!("salvage/{directory_name}"))
    }

    fn read_file(&self, file_name: &str) -> String {
        fs::read_to_string(format!("{}/{file_name}", self.get_salvage_directory())).unwrap()
    }

    /// Parses the JSON Lines file `name` into a map keyed by `"{dataset} {key}"`.
    fn read_json_lines(&self, file_name: &str) -> BTreeMap<String, Value> {
        let build_map_entry =
            |line: Value| (format!("{} {}", line["dataset"].as_str().unwrap(), line["key"].as_str().unwrap()), line);
        self.read_file(file_name).lines().map(|line| build_map_entry(serde_json::from_str(line).unwrap())).collect()
    }

    fn restore_into_target(&self, target: &MongoServer) -> CommandOutput {
        run_quorate(&["restore", &self.get_salvage_directory(), "--to", &target.get_url()])
    }
}

#[test]
#[ignore = "needs the lab"]
fn lists_every_catalog_object_only_on_loser() {
    let winner = MongoServer::initiate_replica_set(&[]);
    winner.run_python(
        "shop.orders.insert_one({'_id': 1}); shop.command('createUser', 'clerk', pwd='first', roles=['read'])",
    );
    let loser = winner.fork_member();
    assert_eq!(MongoSalvageRun::run_salvage(&loser, &winner, 0).command_output.parse_json()["complete"], true);
    winner.run_python("shop.orders.create_index([('b', 1), ('a', 1)], name='pair'); shop.orders.create_index([('same', 1)], name='same')");
    loser.run_python(
        "shop.orders.create_index([('a', 1), ('b', 1)], name='pair')
shop.command('createIndexes', 'orders', indexes=[{'key': {'same': 1.0}, 'name': 'same'}])
shop.orders.create_index('amount')
shop.command('collMod', 'orders', validator={'amount': {'$gt': 0}})
shop.command('create', 'recent', viewOn='orders', pipeline=[{'$limit': 5}])
shop.create_collection('metrics', timeseries={'timeField': 'at'}).insert_one({'at': datetime.datetime.now()})
shop.command('createRole', 'auditor', privileges=[], roles=['read'])
shop.command('updateUser', 'clerk', pwd='second')
admin.command('setDefaultRWConcern', defaultWriteConcern={'w': 1})
admin.notes.insert_one({'_id': 'note'})
client.config.notes.insert_one({'_id': 'note'})",
    );
    let salvage = MongoSalvageRun::run_salvage(&loser, &winner, 1);
    let differences = salvage.read_json_lines("differences.jsonl");
    for record_key in [
        "catalog:index shop.orders/pair",
        "catalog:index shop.orders/amount_1",
        "catalog:collection shop.orders",
        "catalog:view shop.recent",
        "catalog:time-series shop.metrics",
        "catalog:role shop.auditor",
        "catalog:user shop.clerk",
        "catalog:cluster-setting ReadWriteConcernDefaults",
        "config.notes note",
    ] {
        assert_eq!(differences.get(record_key).map(|line| &line["restore"]), Some(&false.into()), "{record_key}");
    }
    assert_eq!(differences["admin.notes note"]["restore"], true);
    assert!(differences.keys().any(|record_key| record_key.starts_with("shop.system.buckets.metrics ")));
    assert!(!differences.contains_key("catalog:index shop.orders/same"));
    let stored_key =
        loser.run_python("print(admin.system.users.find_one()['credentials']['SCRAM-SHA-256']['storedKey'])");
    run_command(Command::new("grep").args(["-rF", "-e", &stored_key, &salvage.get_salvage_directory()]))
        .expect_output(1, "");
    loser.run_python("client.local.command('insert', 'scratch', documents=[{}])");
    MongoSalvageRun::run_salvage(&loser, &winner, 3).command_output.expect_output(3, "local.scratch is not covered");
}

#[test]
#[ignore = "needs the lab"]
fn restores_exactly_without_deleted_documents_or_partial_transactions() {
    let winner = MongoServer::initiate_replica_set(&[]);
    winner.run_python(
        "shop.accounts.insert_one({'_id': 'alice', 'balance': 1})
for name in 'names', 'tags': shop.create_collection(name, collation={'locale': 'en', 'strength': 2})
for name in 'numbers', 'strict', 'transfers': shop.create_collection(name)",
    );
    let loser = winner.fork_member();
    winner.run_python(
        "shop.numbers.insert_many([{'_id': 1}, {'_id': 2}]); shop.numbers.delete_one({'_id': 2})
shop.names.insert_one({'_id': 'DELETED'}); shop.names.delete_many({})
shop.tags.insert_one({'_id': 'PRESENT'})
shop.strict.create_index([('a', 1), ('b', 1)]); shop.strict.create_index([('at', '2dsphere')])
shop.strict.create_index('email', unique=True, sparse=True); shop.strict.insert_one({'_id': 'owner', 'email': 'x'})
shop.command('create', 'shadowed', viewOn='numbers', pipeline=[])",
    );
    loser.run_python(
        "shop.numbers.insert_many([{'_id': 1.0}, {'_id': Decimal128('2.0')}, {'_id': Int64(3)}])
shop.names.insert_many([{'_id': 'deleted'}, {'_id': 7}])
shop.tags.insert_many([{'_id': 'present'}, {'_id': 'new'}])
shop.strict.insert_many([{'_id': 'arrays', 'a': [1], 'b': [2]}, {'_id': 'geo', 'at': 'x'}, {'_id': 'duplicate', 'email': 'x'}, {'_id': 'valid'}])
shop.shadowed.insert_one({'_id': 1})
shop.create_collection('exact', validator={'ts': {'$exists': True}}).create_index('ts')
shop.exact.insert_one({'_id': 1}, bypass_document_validation=True); shop.exact.update_one({}, {'$set': {'ts': Timestamp(0, 0)}})
padding = 'x' * (9 << 20)
def insert_large(session, prefix):
    for index in range(2): shop.transfers.insert_one({'_id': f'{prefix}-{index}', 'padding': padding}, session=session)
run_transaction(lambda session: insert_large(session, 'whole'))
run_transaction(lambda session: (insert_large(session, 'mixed'), shop.accounts.update_one({}, {'$inc': {'balance': 1}}, session=session)))
run_transaction(lambda session: [shop[name].insert_one({'_id': 'refused', 'email': 'x'}, session=session) for name in ('accounts', 'strict')])",
    );
    let salvage = MongoSalvageRun::run_salvage(&loser, &winner, 1);
    let differences = salvage.read_json_lines("differences.jsonl");
    assert_eq!(differences["shop.numbers 1"]["kind"], "conflict");
    for record_key in ["shop.numbers 2", "shop.names deleted", "shop.tags present"] {
        assert_eq!(differences[record_key]["cause"], "changed-on-both", "{record_key}");
    }
    salvage.restore_into_target(&winner).expect_output(1, "5 rejected by the server");
    let outstanding_records = salvage.read_json_lines("outstanding.jsonl");
    for (record_key, expected_reason) in [
        ("shop.strict arrays", "code 171"),
        ("shop.strict geo", "code 16755"),
        ("shop.strict duplicate", "code 11000"),
        ("shop.accounts refused", "code 11000"),
        ("shop.shadowed 1", "a view"),
    ] {
        assert!(
            outstanding_records[record_key].to_string().contains(expected_reason),
            "{}",
            outstanding_records[record_key]
        );
    }
    for (collection, expected_ids) in [
        ("shop.numbers", "1 3"),
        ("shop.names", "7"),
        ("shop.tags", "PRESENT new"),
        ("shop.strict", "owner valid"),
        ("shop.accounts", "alice"),
        ("shop.transfers", "whole-0 whole-1"),
    ] {
        assert_eq!(winner.list_ids(collection), expected_ids, "{collection}");
    }
    let describe_script = "print(list(shop.exact.find()), shop.exact.options(), shop.exact.index_information())";
    assert_eq!(winner.run_python(describe_script), loser.run_python(describe_script));
    assert!(winner.run_python(describe_script).contains("Timestamp(0, 0)"));
}

#[test]
#[ignore = "needs the lab"]
fn preserves_winner_deletes_when_loser_is_from_mongorestore() {
    let (winner, loser, dump_directory) =
        (MongoServer::initiate_replica_set(&[]), MongoServer::initiate_replica_set(&[]), tempfile::tempdir().unwrap());
    winner.run_python("shop.orders.insert_many({'_id': index} for index in range(5))");
    for (tool, server) in [("mongodump", &winner), ("mongorestore", &loser)] {
        let mut command = Command::new(format!("{}/mongo-tools/bin/{tool}", get_lab_home()));
        run_command(
            command.args(["--port", &server.port.to_string(), "--host", "127.0.0.1"]).current_dir(&dump_directory),
        )
        .expect_output(0, "");
    }
    winner.run_python("shop.orders.delete_many({})");
    loser.run_python("shop.orders.insert_one({'_id': 'new'})");
    MongoSalvageRun::run_salvage(&loser, &winner, 1)
        .restore_into_target(&winner)
        .expect_output(0, "1 restored, 5 waiting");
    assert_eq!(winner.list_ids("shop.orders"), "new");
}

#[test]
#[ignore = "needs the lab"]
fn withholds_documents_of_sharded_cluster() {
    let [loser, winner] = [(); 2].map(|()| MongoServer::initiate_replica_set(&["--configsvr"]));
    loser.run_python("client.config.tags.insert_one({'_id': 'zone'}); admin.notes.insert_one({'_id': 'note'})");
    let salvage = MongoSalvageRun::run_salvage(&loser, &winner, 1);
    let differences = salvage.read_json_lines("differences.jsonl");
    assert_eq!(differences["config.tags zone"]["restore"], false);
    assert!(differences["admin.notes note"]["held"].as_str().unwrap().contains("through a mongos"));
    salvage.restore_into_target(&winner).expect_output(0, "0 restored");
    assert_eq!(winner.list_ids("admin.notes"), "");
}
