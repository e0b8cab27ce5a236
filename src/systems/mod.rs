//! Implements the traits of the lower layers for each supported system, in one directory per system, and lists
//! them in `REGISTRY`. A system never imports another, reads incident state, or enforces a safety rule.

mod common;
pub mod elasticsearch;
mod endpoint_table;
pub mod etcd;
pub mod mongodb;
mod response;
mod version;
pub mod zookeeper;

use crate::{
    engine::system::SystemAdapter,
    model::system::SchemeSpec,
    salvage::StoreFactory,
    simulator::{SimulatedSystem, SimulationFactory},
    transport::TargetResolver,
};

/// Only `app` and `ui` read the registry. A lower layer receives the part that it needs as a parameter.
pub static REGISTRY: [&SystemRegistration; 4] =
    [&elasticsearch::REGISTRATION, &zookeeper::REGISTRATION, &mongodb::REGISTRATION, &etcd::REGISTRATION];

pub struct SystemRegistration {
    pub adapter: SystemAdapter,
    pub target_resolver: &'static dyn TargetResolver,
    pub store_factory: &'static dyn StoreFactory,
    pub simulation_factory: SimulationFactory,
}

pub fn list_adapters() -> [&'static SystemAdapter; 4] {
    REGISTRY.map(|system| &system.adapter)
}

pub fn list_simulated_systems() -> [SimulatedSystem; 4] {
    REGISTRY.map(|system| (&system.adapter, system.simulation_factory))
}

pub fn find_system(name: &str) -> Option<&'static SystemRegistration> {
    REGISTRY.into_iter().find(|system| system.adapter.spec.name == name)
}

pub fn list_scheme_specs() -> impl Iterator<Item = (&'static SystemRegistration, &'static SchemeSpec)> {
    REGISTRY.into_iter().flat_map(|system| system.adapter.spec.schemes.iter().map(move |spec| (system, spec)))
}

pub fn find_scheme_spec(scheme_name: &str) -> Option<(&'static SystemRegistration, &'static SchemeSpec)> {
    list_scheme_specs().find(|(_, spec)| spec.scheme.0.eq_ignore_ascii_case(scheme_name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::address::Scheme;

    #[test]
    fn matches_scheme_names_to_the_registry() {
        assert_eq!(list_scheme_specs().map(|(_, spec)| spec.scheme.0).collect::<Vec<_>>(), Scheme::NAMES);
    }
}
