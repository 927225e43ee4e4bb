//! A Postgres server, a Temporal server and workers, all on loopback.

use crate::server::PostgresServer;
use crate::support::{Ended, Folder, Started, until};
use serde_json::Value;
use std::{net::TcpListener, process::Command, time::Duration};
use workflow_runtime::{Postgres, RunInfo, RunState, Runner};

pub struct Rig {
    pub workers: Vec<Started>,
    pub folder: Folder,
    /// Reads the store without the cost of a process.
    pub reader: Runner,
    pub postgres: PostgresServer,
    address: String,
    #[allow(dead_code, reason = "only the benchmark reads it")]
    pub server: Started,
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

impl Rig {
    pub fn new(workers: usize, slots: u32) -> Self {
        let (folder, postgres) = (Folder::new(), PostgresServer::start());
        let address = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr()).unwrap();
        let serve = format!(
            "server start-dev --headless --ip 127.0.0.1 --port {} --log-level error \
             --dynamic-config-value activity.enableStandalone=true",
            address.port()
        );
        let mut temporal = folder.program("temporal", &Vec::from_iter(serve.split_whitespace()));
        temporal.env("HOME", folder.path("")).env("TEMPORAL_VERSION_CHECK_DISABLED", "1");
        let server = Started::new(&mut temporal);
        let store = Postgres::connect(&postgres.url()).unwrap();
        let reader = Runner::builder().store(store).build().unwrap();
        let address = address.to_string();
        let mut rig = Self { workers: Vec::new(), folder, reader, postgres, address, server };
        until(|| rig.temporal("activity count").code == Some(0));
        (0..workers).for_each(|_| rig.add_worker(slots, &[]));
        rig.workers.iter().for_each(|worker| worker.until_it_says("Working on"));
        rig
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
        command.env("HOME", self.folder.path("")).env("TEMPORAL_ADDRESS", &self.address)
    }
}
