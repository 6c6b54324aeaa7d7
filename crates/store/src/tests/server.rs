//! A real PostgreSQL in a temporary directory, reached by a Unix socket.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

const NOBODY: u32 = 65534;
const SETTINGS: &str = "-c listen_addresses= -c fsync=off -c max_connections=400 -c deadlock_timeout=100ms -c shared_buffers=32MB";

pub struct Server {
    dir: PathBuf,
    /// Removes everything once its input is closed, which happens however the tests end.
    undertaker: Child,
}

impl Server {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap().keep();
        if dir.metadata().unwrap().uid() == 0 {
            std::os::unix::fs::chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut undertaker = command(&dir, "sh".as_ref());
        undertaker
            .args(["-c", r#"read -r _; "$0" stop --mode immediate; rm -r "$PWD""#])
            .arg(program("pg_ctl"));
        undertaker.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        let server = Self { undertaker: undertaker.spawn().unwrap(), dir };
        server.run(
            "initdb",
            &["--no-sync", "--auth=trust", "--username=test", "--no-locale", "--encoding=UTF8"],
        );
        server.resume();
        server
    }

    pub fn crash(&self) {
        self.run("pg_ctl", &["stop", "--mode=immediate"]);
    }

    pub fn resume(&self) {
        let settings = format!("{SETTINGS} -k {}", self.dir.display());
        self.run("pg_ctl", &["start", "--log=log", "--options", &settings]);
    }

    /// Returns its URL. Like most in use, its collation is not the order of bytes.
    pub async fn new_database(&self) -> String {
        let name = format!("test_{}", uuid::Uuid::new_v4().simple());
        let locale = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-u-ka-shifted'";
        let mut connection = PgConnection::connect(&self.url("postgres")).await.unwrap();
        connection.execute(AssertSqlSafe(format!("CREATE DATABASE {name} {locale}"))).await.unwrap();
        self.url(&name)
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://test:hunter2@localhost:5432/{database}?host={}", self.dir.display())
    }

    fn run(&self, name: &str, arguments: &[&str]) {
        let output = command(&self.dir, &program(name)).args(arguments).output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This closes its input.
        let _ = self.undertaker.wait();
    }
}

fn program(name: &str) -> PathBuf {
    let dir = std::env::var_os("POSTGRES_BIN");
    Path::new(&dir.expect("set POSTGRES_BIN to the directory of initdb, or use scripts/test")).join(name)
}

fn command(dir: &Path, program: &Path) -> Command {
    let (mut command, owner) = (Command::new(program), dir.metadata().unwrap());
    command.current_dir(dir).env("PGDATA", dir.join("data")).env_remove("PGPORT");
    command.uid(owner.uid()).gid(owner.gid());
    command
}
