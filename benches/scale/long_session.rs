//! Benchmarks 24 hours of polling, with a virtual clock that skips every sleep.

use crate::{
    build_runtime, measure_command,
    mock_cluster::{self, MockCluster},
    print_row,
    screen::TerminalProcess,
};
use futures_util::{FutureExt, future::BoxFuture};
use quorate::{
    app::{
        connection::ClusterConnection,
        poller::DEFAULT_POLL_TIMEOUT,
        session::{IncidentSession, SessionDriver, SessionOptions},
    },
    engine::runbook::Runbook,
    model::{
        address::{Address, Endpoint, Scheme},
        diagnosis::Verdict,
        records::RecordSource,
        request::{RequestOutcome, TransportRequest, UtcTime},
    },
    salvage::{RecordStore, StoreProvider},
    transport::Transport,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

struct VirtualClockTransport {
    mock_cluster: MockCluster,
    opened_at: UtcTime,
    elapsed_seconds: AtomicU64,
}

impl Transport for VirtualClockTransport {
    fn send_request(&self, request: TransportRequest, _: Duration) -> BoxFuture<'static, RequestOutcome> {
        let TransportRequest::Http(request) = request else { panic!("expected an HTTP request") };
        let node_index = mock_cluster::parse_node_index(&request.endpoint.address.format_host());
        let body =
            self.mock_cluster.handle_request(node_index, &request.path, self.elapsed_seconds.load(Ordering::Relaxed));
        std::future::ready(RequestOutcome::Response { status: 200, body: body.into() }).boxed()
    }

    fn get_current_time(&self) -> UtcTime {
        self.opened_at + Duration::from_secs(self.elapsed_seconds.load(Ordering::Relaxed))
    }

    fn sleep_for(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.elapsed_seconds.fetch_add(duration.as_secs(), Ordering::Relaxed);
        tokio::task::yield_now().boxed()
    }
}

#[async_trait::async_trait]
impl StoreProvider for VirtualClockTransport {
    async fn open_store(&self, _: &RecordSource) -> anyhow::Result<Arc<dyn RecordStore>> {
        anyhow::bail!("polling must not open a record store")
    }
}

fn read_resident_megabytes() -> u64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    statm.split(' ').nth(1).unwrap().parse::<u64>().unwrap() / 256
}

pub fn measure_day_of_polling() {
    let temp_directory = tempfile::tempdir().unwrap();
    let incident_directory = temp_directory.path().join("incident");
    let memory_samples = build_runtime().block_on(async {
        let opened_at = chrono::Utc::now() - Duration::from_secs(25 * 3600);
        let transport = Arc::new(VirtualClockTransport {
            mock_cluster: MockCluster::new(30, false),
            opened_at,
            elapsed_seconds: 0.into(),
        });
        let build_endpoint = |node_index| Endpoint {
            scheme: Scheme::HTTP,
            address: Address::new(&mock_cluster::format_host(node_index), mock_cluster::PORT).unwrap(),
        };
        let options = SessionOptions {
            targets: (0..30).map(build_endpoint).collect(),
            cluster_file_path: None,
            poll_timeout: DEFAULT_POLL_TIMEOUT,
            drill_metadata: None,
        };
        let runbook =
            Runbook::load_built_in_runbook(&quorate::systems::find_system("elasticsearch").unwrap().adapter).unwrap();
        let connection = ClusterConnection { transport: transport.clone(), store_provider: transport.clone() };
        let mut driver = SessionDriver::new(
            IncidentSession::create_incident(&incident_directory, options, runbook, Default::default(), connection)
                .unwrap(),
        );
        let mut memory_samples = Vec::new();
        for elapsed_hours in [1, 12, 24] {
            while transport.elapsed_seconds.load(Ordering::Relaxed) < elapsed_hours * 3600 {
                driver.process_next_result().await;
            }
            memory_samples.push(format!("{} MB", read_resident_megabytes()));
        }
        assert_eq!(driver.session.get_diagnosis().unwrap().verdict, Verdict::Healthy);
        memory_samples.join(", ")
    });
    let bundle_megabytes =
        measure_command(1, "", &format!("du -sm {} | cut -f 1", incident_directory.display())).stdout_text;
    let resume_latency =
        TerminalProcess::spawn_process(["resume".into(), incident_directory.display().to_string()]).first_frame_latency;
    print_row(
        "Watching those, whole, for 24 simulated hours",
        format!(
            "{memory_samples} after 1, 12 and 24 hours; a bundle of {} MB, which `resume` opens in {:.2} s",
            bundle_megabytes.trim(),
            resume_latency.as_secs_f64()
        ),
    );
}
