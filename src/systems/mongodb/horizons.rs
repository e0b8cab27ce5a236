//! Split horizons. `hello` names the members as the TLS server name of the connection selects, while the config and
//! `replSetGetStatus` use each member's `host`, which therefore identifies it.

use super::{reader::MongoResponses, replica_set::MongoReplicaSet};
use crate::systems::endpoint_table::EndpointTable;
use itertools::Itertools;
use std::collections::HashMap;

#[derive(Clone)]
pub struct HorizonAlias {
    pub horizon_name: String,
    /// The `host` of the member's entry in the config.
    pub member_host: String,
}

/// Replaces each horizon address in the `hello` responses with the member's `host`, and records each endpoint's alias.
pub fn resolve_horizons(endpoints: &mut EndpointTable<MongoResponses>) {
    let mut aliases = HashMap::new();
    for member in endpoints.iter_entries().filter_map(|entry| entry.get_config()).flat_map(|config| &config.members) {
        aliases.extend(member.list_horizons().map(|(horizon_name, address)| {
            (
                address.to_lowercase(),
                HorizonAlias { horizon_name: horizon_name.into(), member_host: member.host.clone() },
            )
        }));
    }
    if aliases.is_empty() {
        return;
    }
    let find_alias = |address: &str| aliases.get(&address.to_lowercase());
    for endpoint in endpoints.iter_entries().map(|entry| entry.target.endpoint.clone()).collect_vec() {
        let responses = endpoints.get_or_insert_responses(&endpoint);
        let hello = responses.hello.iter_mut().flatten().find_map(|response| response.value.as_mut().ok());
        let reported_alias = hello.as_ref().and_then(|hello| find_alias(hello.me.as_ref()?));
        if let Some(alias) = reported_alias.or_else(|| find_alias(&endpoint.address.to_string())) {
            responses.horizon_alias = Some(alias.clone());
        }
        let Some(hello) = hello else { continue };
        let listed_hosts = hello.hosts.iter_mut().chain(&mut hello.passives).chain(&mut hello.arbiters);
        for host in listed_hosts.chain(&mut hello.me).chain(&mut hello.primary) {
            if let Some(alias) = find_alias(host) {
                host.clone_from(&alias.member_host);
            }
        }
    }
}

impl<'a> MongoReplicaSet<'a> {
    /// Returns the address of the member `host` in the horizon through which this machine reaches the set.
    pub fn get_client_host(&self, host: &str) -> String {
        let find_horizon_address = || {
            let horizon_name =
                &self.members.iter().find_map(|member| member.responses.horizon_alias.as_ref())?.horizon_name;
            let entries = self.members.iter().filter_map(|member| member.get_config()?.find_member(host));
            entries.flat_map(|entry| entry.list_horizons()).find(|(name, _)| name == horizon_name)
        };
        find_horizon_address().map_or(host, |(_, address)| address).into()
    }
}
