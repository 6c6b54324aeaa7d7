//! The case `files`: the code of `hibernal cp`, against GNU tar on both sides of `runsc exec`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tokio::process::Command;

use super::{Sides, expect, status};
use crate::bench::processes::command;
use crate::bench::report::{Comparison, NO_SLOWER, Sample, Unit};
use crate::bench::{Case, scratch};
use crate::client::cp::Remote;

const NAME: &str = "payload";
/// On the root file system of both sandboxes.
const INSIDE: &str = "/root";
const SMALL_FILE_BYTES: u64 = 4096;
const FILES_PER_DIRECTORY: usize = 100;
/// A record and a pipe of 1 MiB, in place of 10 and 64 KiB.
const TUNED_BLOCKS: &str = "--blocking-factor=2048";
const TUNED_PIPE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Hibernal,
    Tar,
    TunedTar,
}

pub async fn measure(sides: &Sides<'_>) -> Result<()> {
    let (mebibytes, files) = sides.bench.size((1024, 10_000), (8, 200));
    compare(sides, &format!("one file of {mebibytes} MiB"), 1, mebibytes << 20).await?;
    compare(sides, &format!("{files} files of 4 KiB"), files, SMALL_FILE_BYTES).await
}

async fn compare(sides: &Sides<'_>, subject: &str, files: usize, file_bytes: u64) -> Result<()> {
    let root = sides.bench.scratch.baseline_dir();
    let trip = Trip { sides, source: root.join("source"), returned: root.join("returned") };
    generate(&trip.source.join(NAME), files, file_bytes)?;
    let original = digests(&trip.source)?;

    let mut samples: [[Vec<Sample>; 3]; 2] = Default::default();
    for _ in 0..sides.bench.samples(5) {
        for way in [Way::Hibernal, Way::Tar, Way::TunedTar] {
            fs::create_dir(&trip.returned)?;
            samples[0][way as usize].push(sides.bench.settle().await?.time(trip.copy_in(way)).await?);
            samples[1][way as usize].push(sides.bench.settle().await?.time(trip.copy_out(way)).await?);
            ensure!(digests(&trip.returned)? == original, "{subject} came back changed");
            trip.remove_copies(way).await?;
        }
    }
    fs::remove_dir_all(&trip.source)?;

    for (direction, [hibernal, tar, tuned]) in ["in", "out"].into_iter().zip(samples) {
        for (remark, baseline, target) in
            [("", tar, Some(NO_SLOWER)), (", against tar with 1 MiB records", tuned, None)]
        {
            let subject = format!("{subject}, {direction}{remark}");
            let mut comparison = Comparison::new(Case::Files, subject, Unit::Milliseconds, "tar", target);
            (comparison.hibernal, comparison.baseline) = (hibernal.clone(), baseline);
            sides.bench.report.add(comparison)?;
        }
    }
    Ok(())
}

/// From `source` into a sandbox, and from there into `returned`.
struct Trip<'a> {
    sides: &'a Sides<'a>,
    source: PathBuf,
    returned: PathBuf,
}

impl Trip<'_> {
    async fn copy_in(&self, way: Way) -> Result<()> {
        match way {
            Way::Hibernal => {
                self.remote()?.upload(&self.source.join(NAME), INSIDE.as_ref(), false, false).await
            }
            _ => pipe(way, (command("tar"), &self.source), (self.tar_inside(), INSIDE.as_ref())).await,
        }
    }

    async fn copy_out(&self, way: Way) -> Result<()> {
        match way {
            Way::Hibernal => {
                self.remote()?.download(&Path::new(INSIDE).join(NAME), &self.returned, false).await
            }
            _ => pipe(way, (self.tar_inside(), INSIDE.as_ref()), (command("tar"), &self.returned)).await,
        }
    }

    async fn remove_copies(&self, way: Way) -> Result<()> {
        fs::remove_dir_all(&self.returned)?;
        let remove = ["rm", "-r", &format!("{INSIDE}/{NAME}")];
        match way {
            Way::Hibernal => expect(0, self.sides.call(&remove)).await,
            _ => expect(0, self.sides.runsc_exec(&remove)).await,
        }
    }

    fn remote(&self) -> Result<Remote> {
        Ok(Remote {
            api: self.sides.server.api.clone(),
            container: self.sides.container()?,
            user: String::new(),
        })
    }

    fn tar_inside(&self) -> Command {
        let mut exec = self.sides.stock.exec(&self.sides.sandbox);
        exec.arg("tar");
        exec
    }
}

/// Each side is a tar command and its directory.
async fn pipe(way: Way, from: (Command, &Path), to: (Command, &Path)) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut flags = vec!["--file=-"];
    if way == Way::TunedTar {
        rustix::pipe::fcntl_setpipe_size(&writer, TUNED_PIPE_BYTES)?;
        flags.extend([TUNED_BLOCKS, "--read-full-records"]);
    }
    let (mut create, mut extract) = (from.0, to.0);
    create.args(&flags).args(["--create", "--directory"]).arg(from.1).arg(NAME).stdout(writer);
    // The owner is the same either way, and this saves it a call for each file.
    extract.args(&flags).args(["--extract", "--no-same-owner", "--directory"]).arg(to.1).stdin(reader);
    // Each command is dropped as it ends, and with it our copy of its end of the pipe.
    let run = async |mut tar: Command| expect(0, status(&mut tar)).await;
    tokio::try_join!(run(create), run(extract)).map(drop)
}

/// Incompressible, and no two alike.
fn generate(root: &Path, files: usize, file_bytes: u64) -> Result<()> {
    let mut noise = blake3::Hasher::new().finalize_xof();
    for number in 0..files {
        let directory = root.join((number / FILES_PER_DIRECTORY).to_string());
        fs::create_dir_all(&directory)?;
        io::copy(
            &mut noise.by_ref().take(file_bytes),
            &mut File::create(directory.join(number.to_string()))?,
        )?;
    }
    Ok(())
}

fn digests(root: &Path) -> Result<Vec<(PathBuf, blake3::Hash)>> {
    let mut files = scratch::file_sizes(root)?;
    files.sort();
    let digest = |(path, _): (PathBuf, u64)| {
        let hash = blake3::Hasher::new().update_reader(File::open(&path)?)?.finalize();
        Ok((path.strip_prefix(root)?.to_owned(), hash))
    };
    files.into_iter().map(digest).collect()
}
