//! Tests the ZooKeeper store against mock servers with fully known write histories.

use crate::{
    support::create_temp_directory,
    zookeeper_mock::{
        DataTree, MockZkServer, NO_AUTH, QUOTA_EXCEEDED, THROTTLED, ZnodeOperation, build_world_acl, split_path,
    },
};
use itertools::Itertools;
use quorate::{
    model::records::{DatasetFilter, DifferenceCause, RecordSource, SalvageDirectory, SalvageSummary},
    salvage::{
        BatchAtomicity, LiveStoreProvider, RecordDifference, RecordStore, SalvageJob, StoreDataset, StoreProvider,
        WriteOutcome, run_salvage,
    },
};
use serde_json::{json, value::to_raw_value};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

type DifferencesByKey = BTreeMap<String, RecordDifference>;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn create_znode(path: &str) -> ZnodeOperation {
    ZnodeOperation::Create(path.into(), Some(path.into()), build_world_acl(31))
}

/// Transactions are separated by `;`. `+path` creates, `-path` deletes, `path=data` updates and `!path` sets the ACL.
fn apply_script(tree: &mut DataTree, script: &str) {
    let parse_operation = |text: &str| match (text.split_at(1), text.split_once('=')) {
        (_, Some((path, data))) => ZnodeOperation::Update(path.into(), data.into()),
        (("+", path), _) => create_znode(path),
        (("-", path), _) => ZnodeOperation::Delete(path.into()),
        ((_, path), _) => ZnodeOperation::SetAcl(path.into(), build_world_acl(1)),
    };
    for transaction in script.split_terminator(';') {
        tree.commit_transaction(&transaction.split_whitespace().map(parse_operation).collect_vec()).expect(transaction);
    }
}

/// Clones `tree` into the loser and the winner. Their later writes have the same zxids but different timestamps.
fn fork_tree(tree: DataTree) -> [DataTree; 2] {
    [1, 2].map(|side_number| DataTree { current_time_ms: side_number * 1_000_000, ..tree.clone() })
}

fn start_forked_servers(shared_script: &str, loser_script: &str, winner_script: &str) -> [MockZkServer; 2] {
    let mut tree = DataTree::new("3.8.4");
    apply_script(&mut tree, shared_script);
    let mut sides = fork_tree(tree);
    apply_script(&mut sides[0], loser_script);
    apply_script(&mut sides[1], winner_script);
    sides.map(MockZkServer::start_server)
}

fn build_source(server: &MockZkServer) -> RecordSource {
    let (address, endpoint) = (&server.address, json!({ "scheme": "zk", "address": server.address }));
    let fields = json!({ "entry": endpoint, "name": address, "nodes": [address], "ids": [], "is_cluster": true });
    serde_json::from_value(fields).unwrap()
}

fn build_store_provider() -> LiveStoreProvider {
    LiveStoreProvider {
        factory: quorate::systems::find_system("zookeeper").unwrap().store_factory,
        login: Default::default(),
    }
}

async fn open_store(server: &MockZkServer) -> Arc<dyn RecordStore> {
    build_store_provider().open_store(&build_source(server)).await.unwrap()
}

fn salvage_servers(servers: &[MockZkServer; 2], path_patterns: &[&str]) -> (SalvageSummary, DifferencesByKey) {
    let (temp_directory, sources) = (create_temp_directory(), servers.each_ref().map(build_source));
    let job = SalvageJob {
        store_provider: &build_store_provider(),
        sources: sources.each_ref(),
        filter: &DatasetFilter(path_patterns.iter().map(ToString::to_string).collect()),
        base_directory: temp_directory.path(),
        now: Default::default(),
        progress: &Default::default(),
    };
    let summary = block_on(run_salvage(&job)).unwrap();
    let lines = SalvageDirectory::from_name(temp_directory.path(), &summary.directory_name).read_differences().unwrap();
    let differences = lines.map(Result::unwrap).map(|difference| (difference.key.clone(), difference)).collect();
    (summary, differences)
}

fn list_restorable_paths(servers: &[MockZkServer; 2], path_patterns: &[&str]) -> String {
    let (summary, differences) = salvage_servers(servers, path_patterns);
    assert_eq!(summary.incomplete_reasons, [""; 0]);
    differences.values().filter(|difference| difference.should_restore).map(|difference| &difference.key).join(" ")
}

const SHARED_SCRIPT: &str = "+/a; +/b; +/a/x; +/b/counter";

#[test]
fn withholds_create_if_transaction_may_have_deleted_or_overwritten() {
    for (loser_script, winner_script, expected_paths) in [
        ("+/b/1; +/b/2 +/b/3", "+/b/4", "/b/1 /b/2 /b/3"),
        ("-/a/x +/b/x; +/b/later", "", "/b/later"),
        // A later create under /a overwrites the pzxid of the delete.
        ("-/a/x +/b/x; +/a/y; +/b/later", "", "/b/later"),
        ("-/a/x +/b/x", "-/a/x +/b/y", ""),
        ("/a/x=1 +/b/x; -/a/x; +/b/later", "", "/b/later"),
        ("/b/counter=1 +/b/1; /b/counter=2; +/b/later", "", "/b/later"),
        ("+/b/earlier; /b/counter=1 +/b/1", "", "/b/earlier"),
        ("/=1 +/b/1; +/b/later", "", "/b/later"),
        ("+/b/1 +/b/2; /b/2=1 /a/x=1", "", ""),
        // The znodes that the loser deleted never existed on the winner.
        ("+/b/1; +/a/lock; -/a/lock +/b/2; +/c; +/c/lock; -/c/lock", "", "/b/1 /b/2 /c"),
    ] {
        let servers = start_forked_servers(SHARED_SCRIPT, loser_script, winner_script);
        assert_eq!(list_restorable_paths(&servers, &[]), expected_paths, "{loser_script} | {winner_script}");
    }
}

#[test]
fn withholds_transaction_that_extends_outside_filter() {
    let servers = start_forked_servers(SHARED_SCRIPT, "-/a/x +/b/x; +/a/1 +/b/1; +/b/2", "");
    assert_eq!(list_restorable_paths(&servers, &["/b"]), "/b/2");
    servers[0].lock_tree().unreadable_paths.insert("/a".into());
    assert_eq!(list_restorable_paths(&servers, &["/b"]), "");
}

#[test]
fn restores_create_only_if_path_never_existed_on_winner() {
    for (shared_script, winner_script, expected_paths) in [
        ("+/a", "+/a/new; -/a/new", ""),
        ("+/a", "+/a/new; -/a/new; -/a; +/a", ""),
        ("+/a; +/a/old; -/a/old; +/b", "+/b/other", "/a/new"),
        ("+/a; +/a/old; -/a/old; +/b", "+/a/other", ""),
        ("+/a; +/a/old; +/b", "-/a/old; +/a/other", "/a/new"),
        ("+/a; +/a/old; +/b", "-/a/old; +/a/new; -/a/new", ""),
    ] {
        let servers = start_forked_servers(shared_script, "+/a/new", winner_script);
        assert_eq!(list_restorable_paths(&servers, &[]), expected_paths, "{shared_script} | {winner_script}");
    }
}

#[test]
fn requires_review_for_acl_change_on_loser() {
    for winner_script in ["", "/a/x=1", "-/a/x"] {
        let (_, differences) = salvage_servers(&start_forked_servers(SHARED_SCRIPT, "!/a/x", winner_script), &[]);
        assert!(differences["/a/x"].needs_review(), "{winner_script}: {:?}", differences["/a/x"]);
    }
    let (_, differences) = salvage_servers(&start_forked_servers("+/a; !/a", "", "/a=1"), &[]);
    assert_eq!(differences["/a"].cause, DifferenceCause::ChangedOnWinner);
}

#[test]
fn compares_quotas_and_root_znode_with_consistent_counts() {
    let quota_script = "+/zookeeper/quota/a; +/zookeeper/quota/a/zookeeper_limits; +/zookeeper/quota/a/zookeeper_stats";
    let (summary, differences) =
        salvage_servers(&start_forked_servers(SHARED_SCRIPT, &format!("!/; {quota_script}"), ""), &[]);
    assert_eq!(summary.incomplete_reasons, [""; 0]);
    let objects = differences.values().map(|difference| (difference.dataset.as_str(), difference.key.as_str()));
    assert!(differences.values().all(RecordDifference::needs_review));
    assert!(objects.clone().contains(&("catalog:root-znode", "/")), "{differences:?}");
    assert!(objects.clone().contains(&("catalog:quota", "/a")), "{differences:?}");
}

#[test]
fn reports_incomplete_salvage_for_orphan_znode() {
    for path_patterns in [&[][..], &["/a"]] {
        let servers = start_forked_servers(SHARED_SCRIPT, "", "");
        servers[0].lock_tree().znodes.insert("/a/deleted/orphan".into(), Default::default());
        let (summary, _) = salvage_servers(&servers, path_patterns);
        assert!(
            !summary.is_loser_fully_salvaged && summary.incomplete_reasons.len() == 1,
            "{:?}",
            summary.incomplete_reasons
        );
    }
}

#[test]
fn reports_incomplete_salvage_for_changed_masked_acl() {
    let servers = start_forked_servers(SHARED_SCRIPT, "", "");
    for server in &servers {
        let masked_acl = (31, "digest".into(), "admin:x".into());
        server.lock_tree().commit_transaction(&[ZnodeOperation::SetAcl("/a".into(), masked_acl)]).unwrap();
    }
    let (summary, _) = salvage_servers(&servers, &[]);
    assert!(
        summary.incomplete_reasons.iter().any(|reason| reason.contains("masked")),
        "{:?}",
        summary.incomplete_reasons
    );
}

#[test]
fn distinguishes_unrelated_ensemble_with_same_paths() {
    let [winner, unrelated_ensemble] = start_forked_servers("", SHARED_SCRIPT, SHARED_SCRIPT);
    let read_identity = |server| block_on(async { open_store(server).await.read_identity().await.unwrap() });
    let recorded_identity = read_identity(&winner);
    apply_script(&mut winner.lock_tree(), "-/a/x; -/a; /b=1; +/c");
    let (later_identity, unrelated_ensemble) = (read_identity(&winner), read_identity(&unrelated_ensemble));
    assert!(
        later_identity.position > recorded_identity.position
            && later_identity.ids.iter().any(|id| recorded_identity.ids.contains(id))
    );
    assert!(
        unrelated_ensemble.ids.len() == 2
            && unrelated_ensemble.ids.iter().all(|id| !recorded_identity.ids.contains(id))
    );
}

/// Fetches `paths` from the loser and creates them on the winner.
fn copy_znodes(servers: &[MockZkServer; 2], paths: &[&str], atomicity: BatchAtomicity) -> Vec<WriteOutcome> {
    block_on(async {
        let (dataset, keys) = (StoreDataset::default(), paths.iter().map(|path| Vec::from(*path)).collect_vec());
        let records = open_store(&servers[0]).await.fetch_records(&dataset, &keys).await.unwrap();
        let records = records.iter().map(|record| (&dataset, record.as_deref().unwrap())).collect_vec();
        open_store(&servers[1]).await.create_records(&records, atomicity).await.unwrap()
    })
}

#[test]
fn reports_each_rejected_znode_and_creates_remaining_znodes() {
    let script = "+/1; +/exists; +/quota; +/quota/child; +/denied; +/large; +/2; +/2/child";
    let servers = start_forked_servers("", script, "+/exists");
    apply_script(&mut servers[0].lock_tree(), &format!("/large={}", "x".repeat(1 << 20)));
    servers[1].lock_tree().create_errors = [("/quota".into(), QUOTA_EXCEEDED), ("/denied".into(), NO_AUTH)].into();
    let paths = script.split("; ").map(|operation| &operation[1..]).collect_vec();
    let outcomes = copy_znodes(&servers, &paths, BatchAtomicity::Independent);
    use WriteOutcome::*;
    assert!(
        matches!(&outcomes[..], [Created, Exists, Rejected(quota_reason), NeedsReview(_), Rejected(_), Rejected(size_reason), Created, Created]
            if quota_reason.contains("QuotaExceeded") && size_reason.contains("jute.maxbuffer")),
        "{outcomes:?}"
    );
    let winner = servers[1].lock_tree();
    let stored_paths = paths.iter().filter(|path| winner.znodes.contains_key(**path)).join(" ");
    assert_eq!(stored_paths, "/1 /exists /2 /2/child");
}

#[test]
fn retries_child_of_throttled_parent() {
    let servers = start_forked_servers("", "+/a; +/a/child", "");
    servers[1].lock_tree().create_errors.insert("/a".into(), THROTTLED);
    let outcomes = copy_znodes(&servers, &["/a", "/a/child"], BatchAtomicity::Independent);
    assert!(matches!(outcomes[..], [WriteOutcome::Overloaded(_), WriteOutcome::Overloaded(_)]), "{outcomes:?}");
}

#[test]
fn applies_transaction_atomically() {
    let servers = start_forked_servers("", "+/a +/a/child +/b", "+/b");
    assert_eq!(copy_znodes(&servers, &["/a", "/b"], BatchAtomicity::Atomic), vec![WriteOutcome::Exists; 2]);
    assert!(!servers[1].lock_tree().znodes.contains_key("/a"));
    assert_eq!(copy_znodes(&servers, &["/a/child", "/a"], BatchAtomicity::Atomic), vec![WriteOutcome::Created; 2]);
}

#[test]
fn restores_null_empty_and_binary_data_and_acls_on_every_version() {
    for version in ["3.4.14", "3.9.5"] {
        let mut sides = fork_tree(DataTree::new(version));
        let znodes = [("/null", None, 1), ("/empty", Some(vec![]), 6), ("/binary", Some(vec![255, 0]), 24)];
        for (path, data, permissions) in znodes.clone() {
            sides[0]
                .commit_transaction(&[ZnodeOperation::Create(path.into(), data, build_world_acl(permissions))])
                .unwrap();
        }
        let servers = sides.map(MockZkServer::start_server);
        assert_eq!(list_restorable_paths(&servers, &[]), "/binary /empty /null");
        copy_znodes(&servers, &["/null", "/empty", "/binary"], BatchAtomicity::Independent);
        for (path, data, permissions) in znodes {
            let znode = &servers[1].lock_tree().znodes[path];
            assert_eq!((&znode.data, znode.acl.0), (&data, permissions), "{version} {path}");
        }
    }
}

#[test]
fn restores_record_without_newer_fields() {
    let server = MockZkServer::start_server(DataTree::new("3.8.4"));
    let record = json!({
        "path": "/a", "text": "", "acl": [{ "scheme": "world", "id": "anyone", "perms": "cdrwa" }],
        "ephemeral": false, "version": 0, "czxid": "0x2", "mzxid": "0x2", "mtime": null,
    });
    let (dataset, record) = (StoreDataset::default(), to_raw_value(&record).unwrap());
    let outcomes = block_on(async {
        open_store(&server).await.create_records(&[(&dataset, &record)], BatchAtomicity::Independent).await
    });
    assert_eq!(outcomes.unwrap(), [WriteOutcome::Created]);
    assert_eq!(server.lock_tree().znodes["/a"].data, Some(vec![]));
}

/// Each operation of a transaction, with the czxid of the znode that it wrote.
type LoggedTransaction = Vec<(ZnodeOperation, u64)>;

fn list_candidate_paths() -> Vec<String> {
    let extend_paths = |paths: &Vec<String>| {
        Some(paths.iter().cartesian_product(["/a", "/b", "/c"]).map(|(path, name)| format!("{path}{name}")).collect())
    };
    std::iter::successors(Some(vec![String::new()]), extend_paths).skip(1).take(3).concat()
}

/// Commits up to `max_transaction_count` random transactions, and returns them by zxid.
fn apply_random_history(
    tree: &mut DataTree,
    rng: &mut fastrand::Rng,
    max_transaction_count: usize,
) -> BTreeMap<u64, LoggedTransaction> {
    let (paths, mut log) = (list_candidate_paths(), BTreeMap::new());
    let delete_percent = rng.u8(..70);
    for _ in 0..rng.usize(..=max_transaction_count) {
        let (mut staging_tree, mut transaction) = (tree.clone(), LoggedTransaction::new());
        for _ in 0..[1, 1, 2, 3][rng.usize(..4)] {
            let has_parent = |path: &&String| staging_tree.znodes.contains_key(split_path(path).0);
            let path = rng.choice(paths.iter().filter(has_parent).collect_vec()).unwrap();
            let czxid = staging_tree.znodes.get(path).map(|znode| znode.czxid.min(tree.zxid + 1));
            let data = rng.u64(..).to_be_bytes().to_vec();
            let operation = match czxid {
                None => ZnodeOperation::Create(path.clone(), Some(data), build_world_acl(31)),
                Some(_) if rng.u8(..100) < delete_percent => ZnodeOperation::Delete(path.clone()),
                Some(_) => ZnodeOperation::Update(path.clone(), data),
            };
            if staging_tree.commit_transaction(std::slice::from_ref(&operation)).is_ok() {
                transaction.push((operation, czxid.unwrap_or(tree.zxid + 1)));
            }
        }
        tree.commit_transaction(&transaction.iter().map(|(operation, _)| operation.clone()).collect_vec()).unwrap();
        log.insert(tree.zxid, transaction);
    }
    log
}

struct RandomFork {
    fork_zxid: u64,
    loser_log: BTreeMap<u64, LoggedTransaction>,
    /// The paths that existed on the winner at the fork or at any later time.
    winner_paths: BTreeSet<String>,
}

/// Replaces the trees of `servers` with a random fork generated from `seed`.
fn generate_fork(servers: &[MockZkServer; 2], seed: u64) -> RandomFork {
    let (mut tree, mut rng) = (DataTree::new("3.8.4"), fastrand::Rng::with_seed(seed));
    apply_random_history(&mut tree, &mut rng, 20);
    let (fork_zxid, mut winner_paths) = (tree.zxid, BTreeSet::from_iter(tree.znodes.keys().cloned()));
    let mut sides = fork_tree(tree);
    let [loser_log, winner_log] = sides.each_mut().map(|tree| apply_random_history(tree, &mut rng, 10));
    winner_paths.extend(winner_log.values().flatten().map(|(operation, _)| operation.get_path().into()));
    servers.iter().zip(sides).for_each(|(server, tree)| *server.lock_tree() = tree);
    RandomFork { fork_zxid, loser_log, winner_paths }
}

#[test]
fn produces_no_false_absence_proof_in_random_histories() {
    let (servers, mut proof_count, mut absent_count) = (start_forked_servers("", "", ""), 0, 0);
    block_on(async {
        let loser = open_store(&servers[0]).await;
        for seed in 0..1500 {
            let fork = generate_fork(&servers, seed);
            // Reopen the store, because it caches by zxid and every generated history reuses the same zxids.
            let winner = open_store(&servers[1]).await;
            let mut paths = list_candidate_paths();
            paths.retain(|path| !servers[1].lock_tree().znodes.contains_key(path));
            let keys = paths.iter().map(|path| path.clone().into_bytes()).collect_vec();
            let shared_zxid = fork.fork_zxid - [0, 0, 3, fork.fork_zxid][seed as usize % 4];
            let proofs = winner.check_keys_never_existed(&StoreDataset::default(), &keys, shared_zxid, &*loser).await;
            for (path, is_proven) in paths.iter().zip_eq(proofs.unwrap()) {
                assert!(!(is_proven && fork.winner_paths.contains(path)), "seed {seed}: {path}");
                proof_count += u32::from(is_proven);
                absent_count += u32::from(!fork.winner_paths.contains(path));
            }
        }
    });
    assert!(proof_count * 2 > absent_count, "{proof_count} of {absent_count}");
}

#[test]
fn preserves_deletes_and_transactions_in_random_histories() {
    let (servers, mut restorable_count) = (start_forked_servers("", "", ""), 0);
    for seed in 0..300 {
        let fork = generate_fork(&servers, seed);
        let (summary, differences) = salvage_servers(&servers, &[]);
        assert_eq!(summary.incomplete_reasons, [""; 0], "seed {seed}");
        let loser = servers[0].lock_tree();
        let is_restorable = |path: &str| differences.get(path).is_some_and(|difference| difference.should_restore);
        for (path, znode) in loser.znodes.iter().filter(|(path, _)| is_restorable(path)) {
            restorable_count += 1;
            assert!(!fork.winner_paths.contains(path), "seed {seed}: {path} existed on the winner");
            for (operation, czxid) in [znode.czxid, znode.mzxid].iter().flat_map(|zxid| &fork.loser_log[zxid]) {
                let written_path = operation.get_path();
                let is_applied = match loser.znodes.get(written_path).filter(|znode| znode.czxid == *czxid) {
                    Some(_) => is_restorable(written_path),
                    None => !fork.winner_paths.contains(written_path),
                };
                assert!(is_applied, "seed {seed}: {path} is restorable without {operation:?}");
            }
        }
    }
    assert!(restorable_count > 100, "{restorable_count}");
}
