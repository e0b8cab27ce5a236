//! Implements `Transport` and `RecordStore` for a simulated cluster, and builds one from a drill file. It never opens a
//! socket, starts a process, or holds a session.

pub mod disk_operations;
mod errors;
mod hosts;
mod operation;
mod records;
mod scenario;
mod script;
mod simulated_actions;
mod simulated_transport;
mod simulation;
mod system_simulation;

pub use errors::{HostCommandError, HostCommandResult, SimulationSpecError};
pub use hosts::{HostState, SimulatedHost, SimulatedHosts};
pub use operation::DrillOperation;
pub use records::{SimulatedReplica, SimulatedStoreProvider, count_records};
pub use scenario::{BUILT_IN_DRILLS, DrillScenario};
pub use script::{DrillInject, DrillScript};
pub use simulated_transport::SimulatedTransport;
pub use simulation::{Simulation, WriteOutcomes};
pub use system_simulation::{
    GroundTruth, GroundTruthSource, NodeOperation, SimulatedApi, SimulatedNodeSpec, SimulatedSystem,
    SimulationConstants, SimulationFactory, SimulationSpec, SystemSimulation, WriteId, WriteLocations,
};
