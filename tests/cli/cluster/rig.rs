//! A Postgres server, a Temporal server and workers, all on loopback.

use crate::server::PostgresServer;
use crate::support::{Ended, Folder, Started, until};
use serde_json::Value;
use std::net::{SocketAddr, TcpListener};
use std::{process::Command, time::Duration};
use workflow_runtime::{Postgres, RunInfo, RunState, Runner};

/// The development server as docs/cluster.md sets it up for throughput.
const SETTINGS: [&str; 5] = [
    "activity.enableStandalone=true",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
    "history.visibilityProcessorSchedulerWorkerCount=1",
    "system.forceSearchAttributesCacheRefreshOnRead=false",
];

pub struct Rig {
    pub workers: Vec<Started>,
    pub folder: Folder,
    /// Reads the store without the cost of a process.
    pub reader: Runner,
    pub postgres: PostgresServer,
    address: SocketAddr,
    /// One more for Temporal.
    setting: Option<&'static str>,
    /// Temporal. Taking it away kills it.
    pub server: Option<Started>,
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

impl Rig {
    pub fn new(workers: usize, slots: u32) -> Self {
        Self::with_setting(workers, slots, None)
    }

    pub fn with_setting(workers: usize, slots: u32, setting: Option<&'static str>) -> Self {
        let (folder, postgres) = (Folder::new(), PostgresServer::start());
        let address = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).unwrap();
        let store = Postgres::connect(&postgres.url()).unwrap();
        let reader = Runner::builder().store(store).build().unwrap();
        let mut rig =
            Self { workers: Vec::new(), folder, reader, postgres, address, setting, server: None };
        rig.start_temporal();
        (0..workers).for_each(|_| rig.add_worker(slots, &[]));
        rig.workers.iter().for_each(|worker| worker.until_it_says("Working on"));
        rig
    }

    /// It has all that it had when it was last killed.
    pub fn start_temporal(&mut self) {
        let serve = format!(
            "server start-dev --headless --ip 127.0.0.1 --port {} --log-level error \
             --db-filename temporal.db --sqlite-pragma journal_mode=WAL \
             --sqlite-pragma synchronous=OFF",
            self.address.port()
        );
        let mut server = self.folder.program("temporal", &Vec::from_iter(serve.split(' ')));
        let settings = SETTINGS.into_iter().chain(self.setting);
        server.args(settings.map(|it| format!("--dynamic-config-value={it}")));
        server.env("HOME", self.folder.path("")).env("TEMPORAL_VERSION_CHECK_DISABLED", "1");
        server.env("GOGC", "400");
        // Starved of processor time it answers requests for a minute, and then gives up starting.
        static STARTING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _turn = STARTING.lock();
        until(|| {
            self.server.take_if(|it| it.child.try_wait().unwrap().is_some());
            self.server
                .get_or_insert_with(|| Started::new(&mut server))
                .printed()
                .contains("Server:")
        });
    }

    /// It is named by its index.
    pub fn add_worker(&mut self, slots: u32, options: &[&str]) {
        let mut worker = self.command(&["worker", "--slots", &slots.to_string()]);
        worker.args(options);
        self.workers.push(Started::new(worker.env("WORKER", self.workers.len().to_string())));
    }

    pub fn run(&self, args: &[&str]) -> Ended {
        Started::new(&mut self.command(args)).wait()
    }

    /// Runs Temporal's own program.
    pub fn temporal(&self, line: &str) -> Ended {
        let mut command = self.folder.program("temporal", &Vec::from_iter(line.split(' ')));
        Started::new(self.connect(&mut command)).wait()
    }

    /// Waits until the run is in this state, and fails at once if it ends in another.
    #[track_caller]
    pub fn until(&self, id: &str, state: RunState) -> RunInfo {
        let status = || block_on(self.reader.status(id)).unwrap();
        until(|| {
            std::thread::sleep(Duration::from_millis(100));
            let run = status();
            let ended = matches!(run.state, RunState::Failed | RunState::Completed);
            assert!(run.state == state || !ended, "{run:#?}");
            run.state == state
        });
        status()
    }

    #[track_caller]
    pub fn result(&self, id: &str) -> Value {
        self.until(id, RunState::Completed);
        block_on(self.reader.output(id)).unwrap()
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = self.folder.program(env!("CARGO_BIN_EXE_cluster-fixture"), args);
        self.connect(&mut command).env("WORKFLOW_STORE", self.postgres.url() + "?lease=10");
        command
    }

    fn connect<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("HOME", self.folder.path("")).env("TEMPORAL_ADDRESS", self.address.to_string())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.server.iter().chain(&self.workers).for_each(|it| eprintln!("---\n{}", it.said()));
        }
    }
}
