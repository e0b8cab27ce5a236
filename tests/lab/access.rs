//! Tests connections to secured clusters through real nginx, TLS, authentication and sshd.

use crate::{
    cluster::{LabCluster, LabSystem},
    pki::TestPki,
    support::{CommandOutput, join_path},
};
use std::{fs, time::Instant};

fn concat_arguments<'a>(leading_arguments: &[&'a str], trailing_arguments: &'a [String]) -> Vec<&'a str> {
    leading_arguments.iter().copied().chain(trailing_arguments.iter().map(String::as_str)).collect()
}

/// On each node, port 9243 serves a valid certificate, 9244 an expired one, and 9245 one for another hostname.
fn start_nginx_proxies(cluster: &LabCluster, pki: &TestPki) {
    let users_path = pki.get_path("users");
    fs::write(&users_path, "monitor:{PLAIN}hunter2hunter2\n").unwrap();
    for node_number in 1..=cluster.node_count {
        let format_server = |(port, certificate_name)| {
            format!(
                "server {{ listen 127.77.0.{node_number}:{port} ssl; ssl_certificate {0}.pem; ssl_certificate_key {0}.key; ssl_client_certificate {1};
                ssl_verify_client on; auth_basic lab; auth_basic_user_file {users_path}; location / {{ proxy_pass http://127.77.0.{node_number}:9200; }} }}",
                pki.get_path(certificate_name),
                pki.get_path("ca.pem")
            )
        };
        let (config_path, server_blocks) = (
            pki.get_path(&format!("nginx-{node_number}")),
            [(9243, "node"), (9244, "expired"), (9245, "misnamed")].map(format_server).concat(),
        );
        fs::write(
            &config_path,
            format!(
                "pid {config_path}.pid; error_log {config_path}.log; events {{}} http {{ access_log off; {server_blocks} }}"
            ),
        )
        .unwrap();
        assert_eq!(cluster.run_shell(Some(&node_number.to_string()), &format!("nginx -c {config_path} 2>&1")), "");
    }
}

#[test]
#[ignore = "needs the lab"]
fn connects_to_opensearch_through_nginx_and_reports_each_tls_error() {
    let (cluster, pki, untrusted_pki) =
        (LabCluster::start_healthy(LabSystem::OpenSearch, 3), TestPki::new("lab"), TestPki::new("other"));
    start_nginx_proxies(&cluster, &pki);
    let run_subcommand = |command: &[&str], port: u16, password: &str, tls_options: &[String]| {
        let (targets, password) = (
            format!("https://monitor@127.77.0.1:{port},127.77.0.2:{port},127.77.0.3:{port}"),
            format!("echo {password}"),
        );
        cluster.run_on_operator_host(&concat_arguments(
            &[command, &[&targets, "--password-command", &password]].concat(),
            tls_options,
        ))
    };
    let (valid_options, password) = (pki.build_tls_options("client"), "hunter2hunter2");
    let run_diagnose = |port, tls_options: &[String]| run_subcommand(&["diagnose"], port, password, tls_options);
    assert_eq!(
        run_subcommand(&["diagnose", "--json", "--deep"], 9243, password, &valid_options)
            .expect_output(0, "healthy")
            .parse_json()["nodes"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    run_diagnose(9243, &[&untrusted_pki.build_tls_options("client")[..2], &valid_options[2..]].concat())
        .expect_output(3, "TLS: its certificate is from a CA that is not trusted");
    run_diagnose(9244, &valid_options).expect_output(3, "TLS: its certificate has expired");
    run_diagnose(9245, &valid_options).expect_output(3, "TLS: its certificate is for another host name");
    run_diagnose(9243, &valid_options[..2]).expect_output(3, "TLS: the server requires a trusted client certificate");
    run_subcommand(&["diagnose"], 9243, "wrong", &valid_options)
        .expect_output(3, "authentication: HTTP 401")
        .expect_output(3, "file-realm user");

    let insecure_options = [&["--insecure".to_owned()], &valid_options[2..]].concat();
    run_subcommand(&["collect", "--dir", &cluster.get_incident_directory()], 9244, password, &insecure_options)
        .expect_output(0, "Certificates were not verified");
    cluster
        .run_on_operator_host(&["diagnose", &cluster.get_incident_directory()])
        .expect_output(0, "Certificates were not verified");
    cluster
        .spawn_quorate(&["resume", &cluster.get_incident_directory(), "--password-command", "echo hunter2hunter2"])
        .wait_for_text("HEALTHY")
        .wait_for_text("Certificates are not verified");
    assert_eq!(cluster.run_shell(None, &format!("grep -rl hunter2 {}", cluster.get_incident_directory())), "");

    run_subcommand(&["preflight"], 9243, password, &valid_options)
        .expect_output(1, "The bootstrap setting was still set when node-1");
    ["stop", "start"].iter().for_each(|subcommand| cluster.run_script(&[subcommand, "1"]));
    cluster.get_json(2, "_cluster/health?wait_for_status=green&wait_for_nodes=3&timeout=9s");
    run_subcommand(&["preflight"], 9243, password, &valid_options).expect_output(0, "PASSED");
}

#[test]
#[ignore = "needs the lab"]
fn connects_to_mongodb_with_tls_password_and_certificate_login() {
    let (cluster, untrusted_pki) =
        (LabCluster::start_with_pki(LabSystem::MongoDb, 3, Some(TestPki::new("lab"))), TestPki::new("other"));
    cluster.run_script(&["scenario", "auth-enabled"]);
    let (pki, tls_options) = cluster.pki.as_ref().map(|pki| (pki, pki.build_tls_options("client"))).unwrap();
    let run_diagnose = |target: &str, tls_options: &[String]| {
        cluster.run_on_operator_host(&concat_arguments(&["diagnose", "--json", target], tls_options))
    };
    let assert_full_access =
        |output: CommandOutput| assert!(!output.expect_output(0, "healthy").stdout.contains("hello-only"));
    assert_full_access(run_diagnose("mongodb://monitor:lab@127.77.0.1", &tls_options));
    let x509_target = format!(
        "mongodb://127.77.0.1/?authMechanism=MONGODB-X509&tlsCAFile={}&tlsCertificateKeyFile={}",
        pki.get_path("ca.pem"),
        pki.get_path("client-with-key.pem")
    );
    assert_full_access(run_diagnose(&x509_target, &[]));
    run_diagnose("mongodb://monitor:wrong@127.77.0.1", &tls_options).expect_output(0, "authentication failed");
    run_diagnose(
        "mongodb://127.77.0.1",
        &[&untrusted_pki.build_tls_options("client")[..2], &tls_options[2..]].concat(),
    )
    .expect_output(3, "a CA that is not trusted");
    run_diagnose("mongodb://127.77.0.1", &tls_options[..2]).expect_output(3, "client certificate");
    run_diagnose("mongodb://127.77.0.1", &[]).expect_output(3, "it requires TLS");
    let connection_string = "mongodb://monitor:lab@127.77.0.1,127.77.0.2/?timeoutMS=20000";
    cluster
        .run_on_operator_host(&concat_arguments(&["preflight", connection_string], &tls_options))
        .expect_output(0, "ms, TLS")
        .expect_output(0, "ms, hello");
}

#[test]
#[ignore = "needs the lab"]
fn detects_locally_unreachable_secondary_in_preflight() {
    let cluster = LabCluster::start_healthy(LabSystem::MongoDb, 3);
    let connection_string = "mongodb://127.77.0.1,127.77.0.2,127.77.0.3/?replicaSet=rs0&w=majority&timeoutMS=20000";
    cluster.run_on_operator_host(&["preflight", connection_string]).expect_output(0, "PASSED");
    cluster.run_on_operator_host(&["preflight", "--node", &cluster.system.get_url(3)]).expect_output(0, "has a leader");
    cluster.run_net_script(&["cut", "3", "ops"]).expect_output(0, "");
    let started_at = Instant::now();
    cluster
        .run_on_operator_host(&["preflight", connection_string])
        .expect_output(2, "cannot reach 127.77.0.3:27017, which can become primary: TCP");
    println!("preflight took {:?}", started_at.elapsed());
    let driver_script = format!(
        "import pymongo; c = pymongo.MongoClient('{connection_string}'); c.admin.command('ping'); c.shop.t.insert_one({{'_id': 1}}); print(c.shop.t.find_one())"
    );
    cluster
        .run_net_script(&["run", "ops", &cluster.get_python_path(), "-c", &driver_script])
        .expect_output(0, "{'_id': 1}");
}

/// Starts sshd on every node, blocks all other ports for the operator's host, and runs `ssh -D 1080` through node 1.
/// Returns the `ssh` command line, without a hostname.
fn start_bastion(cluster: &LabCluster) -> String {
    let home_path = cluster.home_directory.path().display();
    cluster
        .run_shell(None, "cd; mkdir -p /run/sshd; for key in host user; do ssh-keygen -qt ed25519 -N '' -f $key; done");
    let sshd_options = format!(
        "-f /dev/null -h {home_path}/host -o AuthorizedKeysFile={home_path}/user.pub -o StrictModes=no -o PidFile=none -o UsePAM=yes -o MaxStartups=50"
    );
    let firewall_rules = "add table inet shut; add chain inet shut in { type filter hook input priority 0; }; add rule inet shut in ip saddr 127.77.0.254 tcp dport != 22 drop";
    for node_number in 1..=cluster.node_count {
        assert_eq!(
            cluster.run_shell(
                Some(&node_number.to_string()),
                &format!("/usr/sbin/sshd {sshd_options} 2>&1; nft '{firewall_rules}'")
            ),
            ""
        );
    }
    let ssh_command = format!(
        "ssh -F /dev/null -i {home_path}/user -o UserKnownHostsFile={home_path}/known -o StrictHostKeyChecking=accept-new -o LogLevel=ERROR"
    );
    assert_eq!(
        cluster.run_shell(
            None,
            &format!("{ssh_command} -fN -D 127.0.0.1:1080 -o ConnectionAttempts=5 127.77.0.1 >/dev/null 2>&1; echo $?")
        ),
        "0\n"
    );
    ssh_command
}

#[test]
#[ignore = "needs the lab"]
fn connects_through_bastion_with_every_protocol() {
    for (system, node_count, scenario) in [
        (LabSystem::ZooKeeper, 5, "two-ensembles"),
        (LabSystem::MongoDb, 3, "forced-reconfig"),
        (LabSystem::Etcd, 5, "force-new-cluster"),
    ] {
        // The bastion is a cluster node, so the partition must block only the peer ports.
        let cluster = LabCluster::start_in_state(system, node_count, scenario);
        let (minority_nodes, majority_nodes) = if node_count == 5 { ("4 5", "1 2 3") } else { ("1", "2 3") };
        if system != LabSystem::MongoDb {
            cluster.run_net_script(&["cut", minority_nodes, majority_nodes, "2888,3888,2380"]).expect_output(0, "");
            for node_number in 1..=node_count {
                cluster.run_shell(Some(&node_number.to_string()), "for rule in $(nft -a list chain inet cut in | awk '/saddr/ && !/port/ {print $NF}'); do nft delete rule inet cut in handle $rule; done");
            }
        }
        let ssh_command = start_bastion(&cluster);
        cluster
            .run_against_nodes(&["diagnose", "--timeout", "500ms", "--reference", "127.77.0.1:22"])
            .expect_output(3, "TCP: no response")
            .expect_output(3, "reaches the reference");
        cluster
            .run_against_nodes(&["diagnose", "--timeout", "500ms", "--reference", "127.77.0.1:23"])
            .expect_output(3, "may be the partitioned one");
        if system == LabSystem::MongoDb {
            // MongoDB replicates over the client port, so each side needs a separate SOCKS proxy.
            cluster.run_shell(None, &format!("{ssh_command} -fN -D 127.0.0.1:1081 127.77.0.2 >/dev/null 2>&1"));
            cluster.run_against_nodes(&["diagnose", "--deep", "--proxy", "1081"]).expect_output(1, "DEGRADED");
            continue;
        }
        cluster
            .run_against_nodes(&["salvage", "--proxy", "1080", "--dir", &join_path(&cluster.home_directory, "out")])
            .expect_output(if system == LabSystem::Etcd { 3 } else { 1 }, "in conflict");
        let cluster_path = cluster.write_cluster_file(&if system == LabSystem::Etcd {
            crate::etcd::format_start_command()
        } else {
            String::new()
        });
        let remaining_config = fs::read_to_string(&cluster_path).unwrap().split_once('\n').unwrap().1.to_owned();
        fs::write(
            &cluster_path,
            format!("exec = '{ssh_command} {{{{ host }}}}'\n[connect]\nproxy = 'socks5://127.0.0.1:1080'\n{remaining_config}"),
        )
        .unwrap();
        cluster
            .run_on_operator_host(&[
                "collect",
                "--cluster",
                &cluster_path,
                "--dir",
                &join_path(&cluster.home_directory, "seen"),
            ])
            .expect_output(0, "SPLIT BRAIN")
            .expect_output(0, "has the logs of");
        if system == LabSystem::Etcd {
            // An ssh session gets root's real home directory, so set `HOME` to the temporary one.
            fs::write(
                &cluster_path,
                fs::read_to_string(&cluster_path)
                    .unwrap()
                    .replace("host }}", &format!("host }}}} env HOME={}", cluster.home_directory.path().display())),
            )
            .unwrap();
            cluster.finish_incident(cluster.spawn_quorate(&[
                "run",
                "--cluster",
                &cluster_path,
                "--execute",
                "--dir",
                &cluster.get_incident_directory(),
            ]));
        }
        // With an unauthorized key, ssh must fail instead of prompting for a password.
        fs::write(&cluster_path, fs::read_to_string(&cluster_path).unwrap().replace("/user ", "/host ")).unwrap();
        cluster
            .run_on_operator_host(&[
                "collect",
                "--cluster",
                &cluster_path,
                "--dir",
                &join_path(&cluster.home_directory, "refused"),
            ])
            .expect_output(0, "Permission denied");
    }
}

#[test]
#[ignore = "needs the lab"]
fn connects_to_zookeeper_over_mutual_tls() {
    let (cluster, pki) = (LabCluster::start_in_state(LabSystem::ZooKeeper, 5, "two-ensembles"), TestPki::new("lab"));
    for node_number in 1..=cluster.node_count {
        let tls_directives = format!(
            "ssl_certificate {0}.pem; ssl_certificate_key {0}.key; ssl_client_certificate {1}; ssl_verify_client on",
            pki.get_path("node"),
            pki.get_path("ca.pem")
        );
        let (config_path, server_directives) = (
            pki.get_path(&format!("nginx-{node_number}")),
            format!("listen 127.77.0.{node_number}:2281 ssl; {tls_directives}; proxy_pass 127.77.0.{node_number}:2181"),
        );
        let load_module_directive = "load_module /usr/lib/nginx/modules/ngx_stream_module.so";
        fs::write(&config_path, format!("{load_module_directive}; pid {config_path}.pid; error_log {config_path}.log; events {{}} stream {{ server {{ {server_directives}; }} }}")).unwrap();
        assert_eq!(cluster.run_shell(Some(&node_number.to_string()), &format!("nginx -c {config_path} 2>&1")), "");
    }
    let (target, output_directory) = (
        format!("zk://{}", [1, 2, 3, 4, 5].map(|node_number| format!("127.77.0.{node_number}:2281")).join(",")),
        join_path(&cluster.home_directory, "out"),
    );
    cluster
        .run_on_operator_host(&concat_arguments(&["diagnose", &target], &pki.build_tls_options("client")))
        .expect_output(2, "Keep side A");
    cluster
        .run_on_operator_host(&concat_arguments(
            &["salvage", &target, "--dir", &output_directory],
            &pki.build_tls_options("client"),
        ))
        .expect_output(1, "20 znodes only on");
}
