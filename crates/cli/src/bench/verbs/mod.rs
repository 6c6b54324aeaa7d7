//! The case `verbs`: a whole `hibernal` process for each verb, against its call on an open connection.

mod calls;
mod mcp;
mod rare;

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::ate::{Actor, ObjectRef};
use prost::bytes::Bytes;

use self::calls::Call;
use super::processes::{command, output};
use super::report::{Comparison, Sample, Unit};
use super::server::{ATESPACE, Server, TEMPLATE, reference};
use super::workload::Workload;
use super::{Bench, Case};
use crate::client::Connection;

/// Its image has a shell and `wget`. Its server does not run.
pub const WORKLOAD: Workload = Workload::Static;
/// The atespace of the actors that are only listed.
const CROWD: &str = "crowd";
const SMALL_BYTES: usize = 4096;
const CREATIONS_AT_ONCE: usize = 16;

/// A command line, the call that does the same, and the untimed calls that come before and after either.
/// The actor `box` runs, `job` has ended, and nothing is named `new`.
type Verb = (&'static str, Call, &'static [Call], &'static [Call]);

const VERBS: &[Verb] = &[
    ("whoami", Call::SignIn, &[], &[]),
    ("get actor box -a bench", Call::Get, &[], &[]),
    ("get actor box -a bench -o json", Call::Get, &[], &[]),
    ("get actor box -a bench -o yaml", Call::Get, &[], &[]),
    ("get actors -a crowd", Call::List, &[], &[]),
    ("get actors -a crowd -o json", Call::List, &[], &[]),
    ("get actors -a crowd -o yaml", Call::List, &[], &[]),
    ("get actor-templates -a bench", Call::ListTemplates, &[], &[]),
    ("get snapshots job -a bench", Call::GetJob, &[], &[]),
    ("top -a bench -o json", Call::Usage, &[], &[]),
    ("logs job -a bench", Call::Logs, &[], &[]),
    ("events job -a bench", Call::Events, &[], &[]),
    ("wait job -a bench", Call::Wait, &[], &[]),
    ("suspend actor box -a bench", Call::Suspend, &[], &[Call::Resume]),
    ("resume actor box -a bench", Call::Resume, &[Call::Suspend], &[]),
    ("checkpoint actor box -a bench", Call::Checkpoint, &[], &[]),
    ("exec box -a bench -- true", Call::Exec(&["true"]), &[], &[]),
    ("exec box -a bench -- echo hello", Call::Exec(&["echo", "hello"]), &[], &[]),
    ("cp small box:/tmp/small -a bench", Call::Write("small"), &[], &[]),
    ("cp box:/tmp/small returned -a bench", Call::Read("small"), &[], &[]),
    ("cp large box:/tmp/large -a bench", Call::Write("large"), &[], &[]),
    ("cp box:/tmp/large returned -a bench", Call::Read("large"), &[], &[Call::RemoveReturned]),
    ("create actor new -a bench --template workload", Call::Create, &[], &[Call::Delete]),
    ("update actor new -a bench --label run=7", Call::Update, &[Call::Create], &[Call::Delete]),
    ("launch new -a bench --template workload", Call::Launch, &[], &[Call::Delete]),
    ("delete actor new -a bench", Call::Delete, &[Call::Create], &[]),
    ("fork job new -a bench", Call::Fork, &[], &[Call::Delete]),
    ("create tag new -a bench --actor job", Call::CreateTag, &[], &[Call::DeleteTag]),
    ("get tags -a bench", Call::ListTags, &[Call::CreateTag], &[Call::DeleteTag]),
    ("delete tag new -a bench", Call::DeleteTag, &[Call::CreateTag], &[]),
    ("create secret new -a bench", Call::CreateSecret, &[], &[Call::DeleteSecret]),
    ("get secrets -a bench", Call::ListSecrets, &[Call::CreateSecret], &[Call::DeleteSecret]),
    ("delete secret new -a bench", Call::DeleteSecret, &[Call::CreateSecret], &[]),
];

struct Stage<'a> {
    bench: &'a Bench,
    server: Server,
    /// Where the verbs run, with the files that they copy.
    dir: PathBuf,
    crowd: usize,
    lines: usize,
    events: usize,
    large: Bytes,
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let stage = Stage::set(bench).await?;
    stage.floors().await?;
    for &(line, call, before, after) in VERBS.iter().chain(rare::VERBS) {
        let mut comparison = comparison(format!("`{line}`{}", stage.remark(call)), "call");
        for _ in 0..stage.samples() {
            for by_verb in [true, false] {
                stage.calls(before).await?;
                let sample = stage.pause().await?;
                if by_verb {
                    comparison.hibernal.push(sample.time(stage.verb(line)).await?);
                } else {
                    comparison.baseline.push(sample.time(stage.call(call)).await?);
                }
                stage.calls(after).await?;
            }
        }
        bench.report.add(comparison)?;
    }
    mcp::measure(&stage).await?;
    bench.scratch.clear().await
}

fn comparison(subject: String, baseline: &'static str) -> Comparison {
    Comparison::new(Case::Verbs, subject, Unit::Milliseconds, baseline, None)
}

impl<'a> Stage<'a> {
    async fn set(bench: &'a Bench) -> Result<Self> {
        let layout = WORKLOAD.layout(&bench.args.images)?;
        let server = Server::start(&bench.scratch, None).await?;
        let image = server.deploy_guest(&layout).await?;
        let (crowd, lines, events, large_bytes) =
            bench.size((2000, 10_000, 100, 256 << 20), (20, 100, 2, 1 << 20));
        let mut large = vec![0; large_bytes];
        blake3::Hasher::new().finalize_xof().read_exact(&mut large)?;
        let dir = bench.scratch.baseline_dir();
        fs::create_dir_all(&dir)?;
        fs::write(dir.join("small"), &large[..SMALL_BYTES])?;
        fs::write(dir.join("large"), &large)?;
        fs::write(dir.join("secret"), calls::SECRET)?;
        let stage = Self { bench, server, dir, crowd, lines, events, large: large.into() };

        stage.write_documents(&image)?;

        let job = format!(
            "seq {lines}; seq {events} | xargs -I @ wget -qO /dev/null --post-data @ http://169.254.17.1/events"
        );
        let launch = ["launch", "job", "-a", ATESPACE, "--image", &image, "--", "sh", "-c", &job];
        output(stage.server.client()?.args(launch), None).await?;
        stage.verb("launch box -a bench --template workload").await?;
        stage.gather_crowd().await?;
        stage.verb("wait job -a bench --for suspended").await?;
        Ok(stage)
    }

    async fn gather_crowd(&self) -> Result<()> {
        let api = &self.server.api;
        api.create_atespace(&CROWD.parse()?).await?;
        let create = async |number: usize| {
            let labels = [("run".into(), "7".into()), ("number".into(), number.to_string())].into();
            let settings = Actor { actor_template: Some(reference(TEMPLATE)), labels, ..Default::default() };
            let name = ObjectRef { atespace: CROWD.into(), name: format!("member-{number}") };
            api.create_actor_with(&name, settings).await.map(drop)
        };
        stream::iter(0..self.crowd).map(create).buffer_unordered(CREATIONS_AT_ONCE).try_collect().await
    }

    /// What every verb pays: starting the program, and connecting.
    async fn floors(&self) -> Result<()> {
        let mut start = comparison("floor: `--version`, against /bin/true".into(), "true");
        let mut connect = comparison("floor: a new TLS connection and GetActor".into(), "call");
        let afresh =
            async || Connection::open(self.server.api.config()).await?.actor(&reference("box")).await;
        for _ in 0..self.samples() {
            start.hibernal.push(self.pause().await?.time(self.verb("--version")).await?);
            start.baseline.push(self.pause().await?.time(output(&mut command("/bin/true"), None)).await?);
            connect.hibernal.push(self.pause().await?.time(afresh()).await?);
            connect.baseline.push(self.pause().await?.time(self.call(Call::Get)).await?);
        }
        self.bench.report.add(start)?;
        self.bench.report.add(connect)
    }

    async fn verb(&self, line: &str) -> Result<String> {
        let mut verb = self.server.client()?;
        verb.args(line.split(' ')).current_dir(&self.dir);
        if line.starts_with("create secret") {
            verb.stdin(File::open(self.dir.join("secret"))?);
        }
        let printed = output(&mut verb, None).await?;
        ensure!(
            !printed.is_empty()
                || line.starts_with("cp ")
                || line.starts_with("kill ")
                || line.ends_with(" true"),
            "`{line}` printed nothing"
        );
        Ok(printed)
    }

    async fn calls(&self, calls: &[Call]) -> Result<()> {
        for &call in calls {
            self.call(call).await?;
        }
        Ok(())
    }

    fn remark(&self, call: Call) -> String {
        match call {
            Call::List => format!(", {} actors", self.crowd),
            Call::Logs => format!(", {} lines", self.lines),
            Call::Events => format!(", {} events", self.events),
            Call::Write(file) | Call::Read(file) => format!(", {} KiB", self.contents(file).len() >> 10),
            _ => String::new(),
        }
    }

    fn contents(&self, file: &str) -> Bytes {
        if file == "large" { self.large.clone() } else { self.large.slice(..SMALL_BYTES) }
    }

    fn samples(&self) -> u16 {
        self.bench.samples(10)
    }

    /// With so many figures, even the shortest waits for an idle moment would make a tiny run long.
    async fn pause(&self) -> Result<Sample> {
        if self.bench.args.tiny { Ok(Sample::default()) } else { self.bench.settle().await }
    }
}
