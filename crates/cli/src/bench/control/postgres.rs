//! A private PostgreSQL, reached by a Unix socket. It syncs every commit, as by default.

use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::process::{Child, Command};

use crate::bench::{Bench, machine, processes};

const NOBODY: u32 = 65534;
const START_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Postgres {
    pub process: Child,
    programs: PathBuf,
    dir: PathBuf,
}

impl Postgres {
    /// It runs until [`crate::bench::Scratch::clear`].
    pub async fn start(bench: &Bench) -> Result<Self> {
        let (programs, dir) = (bench.postgres_programs()?.to_owned(), bench.scratch.database_dir());
        fs::DirBuilder::new().mode(0o700).create(&dir)?;
        chown(&dir, Some(NOBODY), Some(NOBODY))?;
        let mut initdb = unprivileged(&programs.join("initdb"), &dir);
        initdb.args(["--no-sync", "--auth=trust", "--username=postgres", "--no-locale", "--encoding=UTF8"]);
        processes::output(&mut initdb, None).await.context("any user must be able to enter --scratch")?;

        // The usual advice for a machine's memory. A kill then leaves nothing outside the directory.
        let buffers = format!("--shared_buffers={}MB", bench.size(machine::memory_bytes() >> 22, 128));
        let mut server = unprivileged(&programs.join("postgres"), &dir);
        server.args([&buffers, "--max_wal_size=8GB", "--dynamic_shared_memory_type=mmap"]);
        server.args(["--listen_addresses=", "--port=5432", "-k"]).arg(&dir);
        let log = dir.join("log");
        let process = processes::spawn(server.stderr(File::create(&log)?), None)?;
        let (mut postgres, deadline) = (Self { process, programs, dir }, Instant::now() + START_TIMEOUT);
        while postgres.query("SELECT").await.is_err() {
            ensure!(
                postgres.process.try_wait()?.is_none() && Instant::now() < deadline,
                "PostgreSQL did not start: {}",
                fs::read_to_string(&log)?.lines().last().unwrap_or_default()
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(postgres)
    }

    pub fn url(&self) -> String {
        let dir = self.dir.as_os_str().as_encoded_bytes();
        let dir = percent_encoding::percent_encode(dir, percent_encoding::NON_ALPHANUMERIC);
        format!("postgres://postgres@localhost:5432/postgres?sslmode=disable&host={dir}")
    }

    /// One of its programs, set to use this server.
    pub fn client(&self, program: &str) -> Command {
        let mut command = processes::command(self.programs.join(program));
        command.env_clear().env("PGHOST", &self.dir).env("PGPORT", "5432").env("PGUSER", "postgres");
        command
    }

    pub fn psql(&self, statement: &str) -> Command {
        let mut psql = self.client("psql");
        psql.args(["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--command", statement]);
        psql
    }

    pub async fn query(&self, statement: &str) -> Result<String> {
        Ok(processes::output(&mut self.psql(statement), None).await?.trim().to_owned())
    }

    pub async fn number(&self, statement: &str) -> Result<f64> {
        Ok(self.query(statement).await?.parse()?)
    }
}

/// PostgreSQL refuses to run as root.
fn unprivileged(program: &Path, dir: &Path) -> Command {
    let mut command = processes::command("unshare");
    command.args(["--ipc", &format!("--setgid={NOBODY}"), &format!("--setuid={NOBODY}")]).arg(program);
    command.current_dir(dir).env("PGDATA", dir.join("data"));
    command
}
