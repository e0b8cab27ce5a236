//! Runs drills without a terminal and in simulated time, acting as an operator who follows the runbook.

use quorate::{
    app::{
        drill::{Debrief, DrillSession},
        poller::{DEFAULT_POLL_TIMEOUT, Poller},
        session::SessionDriver,
    },
    engine::{
        incident::{ChoiceValue, Job, JobKind, JobPhase, UserCommand},
        runbook::Runbook,
        system::SystemAdapter,
    },
    model::{
        action::ActionKind,
        diagnosis::{Diagnosis, Verdict},
        records::ReplicaSelection,
    },
    salvage::compare_content,
    simulator::{DrillOperation, DrillScenario, SimulatedStoreProvider, SimulatedTransport, Simulation},
    systems,
};
use std::{future::Future, sync::Arc, time::Duration};

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

fn create_transport(simulation: Simulation) -> SimulatedTransport {
    SimulatedTransport::new(simulation, "2027-01-01T03:00:00Z".parse().unwrap(), Duration::ZERO)
}

/// Returns the result of `diagnose --deep` for `simulation`.
pub async fn run_deep_diagnosis(system: &'static SystemAdapter, simulation: &Simulation) -> Diagnosis {
    let (transport, work_directory) = (Arc::new(create_transport(simulation.clone())), super::create_temp_directory());
    let mut poller =
        Poller::new(transport.clone(), system, &simulation.list_endpoints(), &Default::default(), DEFAULT_POLL_TIMEOUT);
    if let Ok(replicas) = ReplicaSelection::from_diagnosis(&poller.poll_cluster().await.diagnosis) {
        let stores = SimulatedStoreProvider(transport.clone());
        poller.set_content_comparison(Some(
            compare_content(&stores, &*transport, &replicas, work_directory.path(), &Default::default()).await,
        ));
    }
    poller.poll_cluster().await.diagnosis
}

/// Polls `simulation` once, with every node's address as a target, and returns the diagnosis.
pub async fn run_diagnosis(system: &'static SystemAdapter, simulation: &Simulation) -> Diagnosis {
    Poller::new(
        Arc::new(create_transport(simulation.clone())),
        system,
        &simulation.list_endpoints(),
        &Default::default(),
        DEFAULT_POLL_TIMEOUT,
    )
    .poll_cluster()
    .await
    .diagnosis
}

pub struct DrillRunner {
    pub drill: DrillSession,
    pub driver: SessionDriver,
    pub temp_directory: tempfile::TempDir,
    /// If set, the runner randomly adds delays, skips optional tasks and selects any side.
    pub choice_rng: Option<fastrand::Rng>,
}

impl DrillRunner {
    pub async fn from_scenario_name(scenario_name: &str, seed: u64) -> Self {
        Self::start_drill(&DrillScenario::load_scenario(scenario_name).unwrap(), seed, None).await
    }

    pub async fn start_drill(scenario: &DrillScenario, seed: u64, runbook: Option<Runbook>) -> Self {
        let (script, simulation) = scenario
            .instantiate_drill(seed, &systems::list_simulated_systems())
            .unwrap_or_else(|diagnostics| panic!("{diagnostics}"));
        let (temp_directory, runbook) = (
            super::create_temp_directory(),
            runbook.unwrap_or_else(|| Runbook::load_built_in_runbook(script.system).unwrap()),
        );
        let (drill, driver) = DrillSession::start_session(
            script,
            runbook,
            &temp_directory.path().join("drill"),
            create_transport(simulation),
        )
        .unwrap();
        let mut runner = Self { drill, driver, temp_directory, choice_rng: None };
        runner.advance_time(0).await;
        runner
    }

    /// Advances the simulated clock by `seconds`, then processes results until the poll is current and the job idle.
    pub async fn advance_time(&mut self, seconds: u64) {
        self.drill.advance_clock(&mut self.driver, seconds);
        for _ in 0..1000 {
            let session = &self.driver.session;
            let is_poll_current = session.latest_poll.as_ref().is_some_and(|poll| {
                poll.journal_seq >= session.incident.last_action_seq
                    && poll.poll.diagnosis.polled_at == session.get_current_time()
            });
            let is_job_busy = |job: &Job| {
                let is_checking = job.phase == JobPhase::Checking && job.blockers.is_empty();
                is_checking
                    || job.phase == JobPhase::Running
                    || job.phase != JobPhase::Checking
                        && job.checks.iter().any(|check| check.state == quorate::engine::incident::CheckState::Pending)
            };
            if is_poll_current
                && (session.incident.outcome.is_some()
                    || session.current_job.as_ref().is_some_and(|job| !is_job_busy(job)))
            {
                return;
            }
            self.driver.process_next_result().await;
        }
        panic!("the session was not idle after 1000 results\n{}", self.format_timeline());
    }

    pub fn get_current_job(&self) -> Job {
        self.driver.session.current_job.clone().unwrap_or_else(|| panic!("no current job\n{}", self.format_timeline()))
    }

    pub fn get_verdict(&self) -> Verdict {
        self.driver.session.get_diagnosis().unwrap().verdict
    }

    pub fn clone_simulation(&self) -> Simulation {
        self.drill.transport.with_simulation(|simulation| simulation.clone())
    }

    pub fn build_debrief(&self) -> Debrief {
        self.drill.build_debrief(&self.driver.session.incident)
    }

    pub fn format_timeline(&self) -> String {
        let entries =
            self.driver.session.incident.timeline.iter().map(|entry| {
                format!("{} {} {}\n", entry.timestamp.format("%T"), entry.category.get_label(), entry.text)
            });
        let job = self.driver.session.current_job.as_ref().map(|job| {
            format!(
                "at {:?} {:?} {:?}",
                job.title,
                job.phase,
                job.checks.iter().map(|check| (&check.description, &check.state)).collect::<Vec<_>>()
            )
        });
        entries.chain(job).collect()
    }

    pub async fn submit_command(&mut self, command: UserCommand) -> anyhow::Result<()> {
        self.drill.submit_command(&mut self.driver, &command)?;
        self.advance_time(0).await;
        Ok(())
    }

    pub async fn apply_manual_operations(&mut self, operations: &[DrillOperation]) {
        for operation in operations {
            match operation {
                DrillOperation::Wait(seconds) => self.advance_time(*seconds).await,
                _ => drop(self.drill.apply_manual_operation(&mut self.driver, operation)),
            }
        }
        self.advance_time(1).await;
    }

    fn should_randomize_action(&mut self, probability_denominator: u8) -> bool {
        self.choice_rng.as_mut().is_some_and(|choice_rng| choice_rng.u8(..probability_denominator) == 0)
    }

    /// Returns whether the cluster would have no quorum even after a heal and a start of every node but the losers.
    fn is_quorum_unrecoverable(&self) -> bool {
        let mut simulation = self.clone_simulation();
        let losers: Vec<_> = self.driver.session.incident.list_losers().collect();
        for host_index in simulation.hosts.list_host_indices() {
            if losers.contains(&&simulation.hosts.machines[host_index].address) {
                simulation.apply_operation(&DrillOperation::Stop(host_index));
            } else {
                simulation.apply_operation(&DrillOperation::Resume(host_index));
                simulation.apply_operation(&DrillOperation::Start(host_index));
            }
        }
        simulation.apply_operation(&DrillOperation::Heal);
        simulation.apply_operation(&DrillOperation::Wait(120));
        simulation.get_ground_truth().verdict == Verdict::NoQuorum
    }

    fn select_next_command(&mut self) -> Option<UserCommand> {
        let (job, reason) = (self.get_current_job(), "as rehearsed".to_owned());
        let path = self.driver.session.incident.path;
        if path == Some(Verdict::Unknown) && matches!(job.kind, JobKind::Gate) && !job.can_confirm() {
            let path = self.clone_simulation().get_ground_truth().verdict;
            return (path != Verdict::Unknown).then_some(UserCommand::SelectPath { path, reason });
        }
        Some(match &job.kind {
            JobKind::Choice { candidates, .. } => {
                let mut eligible_candidates: Vec<_> =
                    candidates.iter().filter(|candidate| candidate.consequence.is_ok()).collect();
                let expected_choice = ChoiceValue::Option(
                    if matches!(eligible_candidates.first()?.value, ChoiceValue::Option(_))
                        && self.is_quorum_unrecoverable()
                    {
                        "gone"
                    } else {
                        "returning"
                    }
                    .into(),
                );
                // With `choice_rng`, sides are shuffled. Node candidates keep their order, which is best first.
                let is_side_choice = matches!(eligible_candidates[0].value, ChoiceValue::Side(_));
                self.choice_rng
                    .iter_mut()
                    .filter(|_| is_side_choice)
                    .for_each(|choice_rng| choice_rng.shuffle(&mut eligible_candidates));
                let should_follow_recommendation = !self.should_randomize_action(3);
                let preferred_candidate = eligible_candidates.iter().find(|candidate| {
                    candidate.value == expected_choice || candidate.is_recommended && should_follow_recommendation
                });
                UserCommand::Choose {
                    job: job.id,
                    value: preferred_candidate.unwrap_or(&eligible_candidates[0]).value.clone(),
                    reason,
                }
            }
            JobKind::Close(statement) if let Some(item) = statement.list_unaccepted_items().pop() => {
                UserCommand::AcceptData { job: job.id, item, reason }
            }
            JobKind::TextInput => UserCommand::Answer { job: job.id, text: reason },
            JobKind::Action(target) if target.kind == ActionKind::Decommission && job.can_confirm() => {
                UserCommand::Confirm(job.id)
            }
            _ if job.is_optional && self.should_randomize_action(3) => UserCommand::Skip(job.id),
            _ if job.can_run() && job.phase == JobPhase::Ready && !job.is_observed() => {
                UserCommand::Run { job: job.id, user_input: job.confirmation_text }
            }
            _ if job.can_confirm() => UserCommand::Confirm(job.id),
            _ => return None,
        })
    }

    /// For a gate that does not pass, selects the path that the logs would indicate, or else the suggested path.
    fn select_fallback_path(&self) -> Option<UserCommand> {
        let (session, ground_truth) = (&self.driver.session, self.clone_simulation().get_ground_truth());
        let logged_verdict = (ground_truth.is_unobservable && session.incident.list_losers().next().is_none())
            .then_some(ground_truth.verdict);
        let path = logged_verdict
            .or(session.get_evaluator()?.suggest_path())
            .filter(|_| !self.get_current_job().is_optional)?;
        Some(UserCommand::SelectPath { path, reason: "the gate stays shut".into() })
    }

    /// Follows the runbook with no override, until `should_stop` returns true or the incident is closed.
    pub async fn run_until(&mut self, should_stop: impl Fn(&Job) -> bool) -> anyhow::Result<()> {
        const TIMEOUT_SECONDS: u64 = 300;
        let mut waited_seconds = 0;
        for _ in 0..600 {
            if self.driver.session.incident.outcome.is_some() || should_stop(&self.get_current_job()) {
                return Ok(());
            }
            match self
                .select_next_command()
                .or_else(|| (waited_seconds >= TIMEOUT_SECONDS / 3).then(|| self.select_fallback_path())?)
                .or_else(|| {
                    (waited_seconds >= TIMEOUT_SECONDS / 2 && self.get_current_job().is_optional)
                        .then(|| UserCommand::Skip(self.get_current_job().id))
                }) {
                Some(command) => {
                    self.submit_command(command).await?;
                    waited_seconds = 0;
                    if self.should_randomize_action(8) {
                        self.advance_time(25).await;
                    }
                }
                // A randomly skipped task was required, so reopen the second step and continue without `choice_rng`.
                None if waited_seconds >= TIMEOUT_SECONDS && self.choice_rng.take().is_some() => {
                    let step_index = self.driver.session.get_evaluator().unwrap().list_steps()[1].index;
                    self.submit_command(UserCommand::ReopenStep {
                        step_index,
                        reason: "once more, by the book".into(),
                    })
                    .await?;
                    waited_seconds = 0;
                }
                None if waited_seconds >= TIMEOUT_SECONDS => break,
                None => {
                    let wait_seconds = (waited_seconds / 2).max(8);
                    self.advance_time(wait_seconds).await;
                    waited_seconds += wait_seconds;
                }
            }
        }
        anyhow::bail!("the runbook made no progress\n{}", self.format_timeline())
    }

    pub async fn run_to_completion(&mut self) -> anyhow::Result<()> {
        self.run_until(|_| false).await
    }
}
