//! Filling the database with copies of the rows of one real suspended actor, each with ids of its own.

use std::ops::Range;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tokio::io::{AsyncWriteExt, BufWriter};

use super::postgres::Postgres;
use super::workers::{OBJECT_BYTES, OBJECTS};
use crate::bench::processes;
use crate::bench::server::ATESPACE;

/// Gives every name the same length.
pub const FIRST_NUMBER: u32 = 1_000_000;
/// The length of what precedes the rows in COPY's binary format.
const HEADER: usize = 19;
const TRAILER: [u8; 2] = [0xff; 2];
const BUFFER_BYTES: usize = 1 << 20;

/// What differs between copies.
struct Ids {
    name: String,
    uid: String,
    snapshot: String,
}

impl Ids {
    /// A snapshot's id follows from its actor's number and version, so that activation.sql can find it.
    fn of(number: u32, version: u32) -> Self {
        let hex = hex::encode(fastrand::Rng::with_seed(number.into()).u128(..).to_le_bytes());
        let uid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
        let mix = (FIRST_NUMBER + number + 7919 * version).wrapping_mul(2_654_435_761);
        Self { name: name(number), snapshot: format!("{mix:08x}{}", &uid[8..]), uid }
    }

    fn each(&self) -> [&[u8]; 3] {
        [&self.name, &self.uid, &self.snapshot].map(|id| id.as_bytes())
    }
}

pub fn name(number: u32) -> String {
    format!("actor-{}", FIRST_NUMBER + number)
}

/// The model's rows of one table.
struct Rows {
    table: &'static str,
    bytes: Vec<u8>,
    /// Where each of [`Ids::each`] occurs.
    places: [Vec<usize>; 3],
    /// A record, which begins with a checksum of the rest.
    body: Option<Range<usize>>,
}

pub struct Model {
    version: u32,
    tables: Vec<Rows>,
}

impl Model {
    /// The actor is suspended, and has one snapshot.
    pub async fn read(postgres: &Postgres, name: &str) -> Result<Self> {
        let ids = "SELECT uid, snapshot_uid, version FROM actors JOIN holds ON holder_uid = uid";
        let found = postgres.query(&format!("{ids} WHERE name = '{name}'")).await?;
        let [uid, snapshot, version] =
            found.split('|').collect::<Vec<_>>().try_into().ok().context(found.clone())?;
        let ids = Ids { name: name.into(), uid: uid.into(), snapshot: snapshot.into() };
        let mut tables = Vec::new();
        for (table, filter, has_body) in [
            ("actors", format!("uid = '{uid}'"), true),
            ("snapshots", format!("uid = '{snapshot}'"), true),
            ("holds", format!("snapshot_uid = '{snapshot}'"), false),
            ("objects", format!("snapshot_uid = '{snapshot}'"), false),
            ("object_sizes", format!("uri LIKE '%{snapshot}%'"), false),
        ] {
            let dump = format!("COPY (SELECT * FROM {table} WHERE {filter}) TO STDOUT (FORMAT binary)");
            let dump = postgres.psql(&dump).stdout(Stdio::piped()).output().await?.stdout;
            let bytes = dump.get(HEADER..).and_then(|rows| rows.strip_suffix(&TRAILER));
            let bytes = bytes.with_context(|| format!("cannot read the table {table}"))?.to_vec();
            let mut body = None;
            if has_body {
                let text = format!("SELECT encode(body, 'hex') FROM {table} WHERE {filter}");
                let sealed = hex::decode(postgres.query(&text).await?)?;
                let start = *places(&bytes, &sealed).first().context("the model has changed")?;
                body = Some(start..start + sealed.len());
            }
            tables.push(Rows { table, places: ids.each().map(|id| places(&bytes, id)), bytes, body });
        }
        Ok(Self { version: version.parse()?, tables })
    }

    pub async fn multiply(&self, postgres: &Postgres, numbers: Range<u32>) -> Result<()> {
        try_join_all(self.tables.iter().map(|rows| self.fill(postgres, rows, numbers.clone()))).await?;
        let (actors, bytes) = (numbers.len(), (numbers.len() * OBJECTS.len()) as u64 * OBJECT_BYTES);
        postgres.query(&format!("SELECT tally('{ATESPACE}', {actors}, {bytes})")).await?;
        postgres.query("VACUUM ANALYZE").await?;
        postgres.query("CHECKPOINT").await.map(drop)
    }

    async fn fill(&self, postgres: &Postgres, rows: &Rows, numbers: Range<u32>) -> Result<()> {
        let mut copy = postgres.psql(&format!("COPY {} FROM STDIN (FORMAT binary)", rows.table));
        // No triggers, and so no order among the tables.
        copy.env("PGOPTIONS", "-c session_replication_role=replica").stdin(Stdio::piped());
        let mut copy = processes::spawn(&mut copy, None)?;
        let mut input = BufWriter::with_capacity(BUFFER_BYTES, copy.stdin.take().context("it has no input")?);
        input.write_all(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0").await?;
        let mut bytes = rows.bytes.clone();
        for number in numbers {
            for (id, places) in Ids::of(number, self.version).each().into_iter().zip(&rows.places) {
                places.iter().for_each(|&place| bytes[place..place + id.len()].copy_from_slice(id));
            }
            if let Some(body) = rows.body.clone() {
                let (checksum, message) = bytes[body].split_at_mut(size_of::<u32>());
                checksum.copy_from_slice(&crc32fast::hash(message).to_le_bytes());
            }
            input.write_all(&bytes).await?;
        }
        input.write_all(&TRAILER).await?;
        input.flush().await?;
        drop(input);
        ensure!(copy.wait().await?.success(), "cannot fill the table {}", rows.table);
        Ok(())
    }
}

fn places(bytes: &[u8], wanted: &[u8]) -> Vec<usize> {
    bytes.windows(wanted.len()).enumerate().filter(|(_, it)| *it == wanted).map(|(place, _)| place).collect()
}
