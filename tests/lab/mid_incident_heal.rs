//! A heal in the middle of an incident, on a real MongoDB replica set.

use crate::cluster::{LabCluster, LabSystem};

#[test]
#[ignore = "needs the lab"]
fn preserves_recommendation_across_heal_and_resume() {
    let cluster = LabCluster::start_in_state(LabSystem::MongoDb, 3, "forced-reconfig");
    // Without a cluster file, the replica set configs are the only source of the voter list.
    let urls: Vec<String> = (1..=3).map(|node_number| LabSystem::MongoDb.get_url(node_number)).collect();
    let bundle_path = cluster.get_incident_directory();
    let mut terminal =
        cluster.spawn_quorate(&["run", &urls[0], &urls[1], &urls[2], "--timeout", "5s", "--dir", &bundle_path]);
    terminal.wait_for_text("SPLIT BRAIN").wait_for_text("enter continue");
    cluster.run_net_script(&["heal"]);
    terminal.wait_until("the earlier-recommendation finding", |_| {
        let diagnosis =
            cluster.run_on_operator_host(&["diagnose", "--json", "--at", "last", &bundle_path]).parse_json();
        let findings = diagnosis["findings"].as_array()?;
        // The two members adopt the forced config one after the other, and are separate sides in between.
        let is_removed_pair = |side: &serde_json::Value| side["has_quorum"] == false && side["votes"] == 2;
        (findings.iter().any(|finding| finding["code"] == "earlier-recommendation")
            && diagnosis["sides"].as_array()?.iter().any(is_removed_pair))
        .then_some(())
    });
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);

    let mut terminal = cluster.spawn_quorate(&["resume", &bundle_path]);
    terminal.wait_for_text("enter continue");
    terminal.send_keys("q");
    assert_eq!(terminal.wait_for_exit(), 0);
    let diagnosis = cluster.run_on_operator_host(&["diagnose", "--json", "--at", "last", &bundle_path]).parse_json();
    println!("{} {} {}", diagnosis["recommended"], diagnosis["membership"], diagnosis["sides"]);
    let sides = diagnosis["sides"].as_array().unwrap();
    let recommended_side = sides.iter().find(|side| side["id"] == diagnosis["recommended"]["side"]).unwrap();
    assert_eq!(recommended_side["nodes"], serde_json::json!(["127.77.0.2:27017", "127.77.0.3:27017"]));
    assert_eq!((&recommended_side["votes"], &diagnosis["membership"]["total"]), (&2.into(), &3.into()));
}
