//! The `-f` flag.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use hibernal_api::manifest::{self, Document, Manifest};

#[derive(clap::Args)]
pub struct ManifestFile {
    /// A YAML or JSON manifest; - for standard input
    #[arg(short, long = "filename", value_name = "FILE")]
    file: PathBuf,
}

impl ManifestFile {
    pub fn all<M: Manifest>(&self) -> Result<Vec<Document<M>>> {
        if self.file.as_os_str() == "-" {
            return Ok(manifest::read("<stdin>", io::stdin())?);
        }
        let file = self.file.display().to_string();
        let input = fs::File::open(&self.file).with_context(|| format!("cannot open the manifest {file}"))?;
        Ok(manifest::read(&file, input)?)
    }

    pub fn one<M: Manifest>(&self) -> Result<Document<M>> {
        let mut documents = self.all()?;
        if let Some(second) = documents.get(1) {
            bail!(second.origin.locate(&format!("this is a second {}; merge the two", M::NOUN)));
        }
        Ok(documents.remove(0))
    }
}
