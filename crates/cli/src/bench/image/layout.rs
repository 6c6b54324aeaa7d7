//! A generated OCI layout, the same on every run, that is shaped like a real image: layers of very
//! different sizes, many small files and a few large ones, which gzip shrinks to about a third.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fastrand::Rng;

use crate::bench::processes::{command, output};
use crate::bench::scratch;
use crate::bench::workload::latest;

const SEED: u64 = 1;
/// Files are slices of it. gzip looks back only 32 KiB, so it cannot tell.
const CORPUS_BYTES: usize = 16 << 20;
const FILES_PER_DIR: usize = 20;
const EXTENSION: &str = "generated";

/// The size of each file, by its name.
type Sizes = BTreeMap<OsString, u64>;

pub struct Layout {
    pub dir: PathBuf,
    files: Sizes,
}

impl Layout {
    pub async fn generate(dir: PathBuf, total_bytes: usize, layers: u32) -> Result<Self> {
        let (image, archive) = (latest(&dir), dir.with_extension("tar"));
        output(command("umoci").args(["init", "--layout"]).arg(&dir), None).await?;
        output(command("umoci").args(["new", "--image", &image]), None).await?;
        let mut random = Rng::with_seed(SEED);
        let corpus = corpus(&mut random);
        let mut layout = Self { dir, files: Sizes::new() };
        // The nth layer is an nth of the first.
        let shares: f64 = (1..=layers).map(|layer| f64::from(layer).recip()).sum();
        for layer in 1..=layers {
            let bytes = total_bytes as f64 / shares / f64::from(layer);
            layout.write_layer(&archive, layer, bytes as usize, &corpus, &mut random)?;
            output(command("umoci").args(["raw", "add-layer", "--image", &image]).arg(&archive), None)
                .await?;
        }
        fs::remove_file(archive)?;
        output(command("umoci").args(["gc", "--layout"]).arg(&layout.dir), None).await?;
        Ok(layout)
    }

    pub fn file_count(&self) -> usize {
        self.files.len()
    }

    /// Every file must be somewhere under `dir`, with its size.
    pub fn check_unpacked(&self, dir: &Path) -> Result<()> {
        let found = sizes(dir)?;
        for (name, size) in &self.files {
            ensure!(
                found.get(name) == Some(size),
                "{} was not unpacked whole in {}",
                name.display(),
                dir.display()
            );
        }
        Ok(())
    }

    fn write_layer(
        &mut self,
        path: &Path,
        layer: u32,
        bytes: usize,
        corpus: &[u8],
        random: &mut Rng,
    ) -> Result<()> {
        let mut archive = tar::Builder::new(BufWriter::new(File::create(path)?));
        let mut directory = format!("layer-{layer}");
        archive.append_data(&mut header(tar::EntryType::Directory, 0), &directory, io::empty())?;
        let (mut left, first) = (bytes, self.files.len());
        while left > 0 {
            let number = self.files.len();
            if (number - first).is_multiple_of(FILES_PER_DIR) {
                directory = format!("layer-{layer}/package-{number}");
                archive.append_data(&mut header(tar::EntryType::Directory, 0), &directory, io::empty())?;
            }
            let (name, size) = (format!("{number}.{EXTENSION}"), file_size(random).min(left));
            let contents = &corpus[random.usize(..=corpus.len() - size)..][..size];
            archive.append_data(
                &mut header(tar::EntryType::Regular, size),
                format!("{directory}/{name}"),
                contents,
            )?;
            self.files.insert(name.into(), size as u64);
            left -= size;
        }
        archive.into_inner()?.into_inner()?;
        Ok(())
    }
}

fn header(kind: tar::EntryType, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size as u64);
    header
}

/// Mostly sources, of 256 B to 128 KiB; one in 200 is a library of 1 to 16 MiB.
fn file_size(random: &mut Rng) -> usize {
    let (least, most) = if random.u8(..200) == 0 { (20.0, 24.0) } else { (8.0, 17.0) };
    (least + random.f64() * (most - least)).exp2() as usize
}

/// Words, of which a few are common, with a run of noise now and then.
fn corpus(random: &mut Rng) -> Vec<u8> {
    let word = |_| (0..random.usize(3..16)).map(|_| random.lowercase() as u8).chain(*b" ").collect();
    let words: Vec<Vec<u8>> = (0..2048).map(word).collect();
    let mut corpus = Vec::new();
    while corpus.len() < CORPUS_BYTES {
        if random.u8(..) == 0 {
            corpus.extend((0..256).map(|_| random.u8(..)));
        }
        corpus.extend(&words[(words.len() as f64).powf(random.f64()) as usize - 1]);
    }
    corpus
}

fn sizes(dir: &Path) -> io::Result<Sizes> {
    let files = scratch::file_sizes(dir)?.into_iter();
    Ok(files.filter_map(|(path, size)| Some((path.file_name()?.to_owned(), size))).collect())
}
