//! From the IMAGE argument to an image that the server holds.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::hibernal::{Image, PullImageRequest};
use hibernal_api::names::Label;

use crate::client::progress::Progress;
use crate::client::{Connection, import};

const BUILD_FILES: [&str; 2] = ["Dockerfile", "Containerfile"];
const BUILDERS: [&str; 2] = ["docker", "podman"];

pub enum Source {
    Reference(String),
    Archive(PathBuf),
    Build { folder: PathBuf, file: PathBuf },
}

impl Source {
    pub fn of(argument: &str) -> Result<Self> {
        let path = std::path::absolute(argument).context("IMAGE is empty")?;
        if let Some(file) = BUILD_FILES.iter().map(|name| path.join(name)).find(|file| file.is_file()) {
            Ok(Self::Build { folder: path.canonicalize()?, file })
        } else if path.is_file() || import::is_layout(&path) {
            Ok(Self::Archive(path))
        } else if !argument.starts_with(['.', '/']) && !argument.ends_with('/') && !argument.ends_with(".tar")
        {
            Ok(Self::Reference(argument.to_owned()))
        } else if path.is_dir() {
            bail!("{argument} holds no Dockerfile, Containerfile or OCI layout; give a folder that does")
        } else {
            bail!("cannot find {argument}; give an image reference, an archive or a folder")
        }
    }

    /// A name for the actor, if one can be made from the image's.
    pub fn name(&self) -> Option<Label> {
        let base = match self {
            Self::Reference(reference) => {
                reference.split('@').next()?.rsplit('/').next()?.split(':').next()?
            }
            Self::Archive(path) => path.file_prefix()?.to_str()?,
            Self::Build { folder, .. } => folder.file_name()?.to_str()?,
        };
        base.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-").trim_matches('-').parse().ok()
    }

    pub async fn obtain(&self, api: &Connection, name: &Label) -> Result<Image> {
        let images = match self {
            Self::Reference(reference) => return pull(api, reference).await,
            Self::Archive(path) => import::import(api, path, None).await?,
            Self::Build { folder, file } => {
                let tag = format!("localhost/hibernal-run/{name}");
                save(api, build(folder, file, &tag)?, &tag)
                    .await
                    .with_context(|| format!("cannot import {tag}"))?
            }
        };
        let references: Vec<_> = images.iter().map(|image| image.reference.as_str()).collect();
        ensure!(images.len() <= 1, "the archive holds several images; run one of {}", references.join(", "));
        images.into_iter().next().context("the archive holds no image")
    }
}

async fn pull(api: &Connection, reference: &str) -> Result<Image> {
    let mut progress = Progress::new(reference);
    let mut replies =
        api.hibernal().pull_image(PullImageRequest { reference: reference.into() }).await?.into_inner();
    loop {
        let reply = replies.message().await?.context("the server sent no image")?;
        if let Some(image) = reply.image {
            return Ok(image);
        }
        progress.report(reply.progress);
    }
}

/// Builds with the first builder that is installed, and returns its name.
fn build(folder: &Path, file: &Path, tag: &str) -> Result<&'static str> {
    for builder in BUILDERS {
        let mut command = Command::new(builder);
        command.args(["build", "--tag", tag, "--file"]).args([file, folder]).stdout(io::stderr());
        // Docker's attestations differ in every build, which would make each run a redeploy.
        command.env("BUILDX_NO_DEFAULT_ATTESTATIONS", "1");
        match command.status() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => bail!("cannot run {builder}: {error}"),
            Ok(status) => {
                ensure!(status.success(), "`{builder} build` failed ({status}); see its output above")
            }
        }
        return Ok(builder);
    }
    bail!(
        "building {} needs docker or podman; install one, or give an image reference or archive",
        file.display()
    )
}

async fn save(api: &Connection, builder: &'static str, tag: &str) -> Result<Vec<Image>> {
    let mut saving = Command::new(builder).args(["save", tag]).stdout(Stdio::piped()).spawn()?;
    import::send(api, tag, None, 0, move |chunks| {
        let copied = chunks.append(saving.stdout.take().context("no output to read")?);
        let status = saving.wait()?;
        ensure!(status.success(), "`{builder} save` failed ({status}); see its output above");
        copied
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(argument: &str) -> String {
        Source::of(argument).unwrap().name().unwrap().to_string()
    }

    #[test]
    fn actors_are_named_after_their_images() {
        assert_eq!(name("localhost:5000/team/My_Agent:v1.2@sha256:00"), "my-agent");
        let root = tempfile::tempdir().unwrap();
        let (folder, archive) = (root.path().join("web.app"), root.path().join("bot.tar.gz"));
        std::fs::create_dir(&folder).unwrap();
        assert!(
            Source::of(folder.to_str().unwrap()).is_err() && Source::of(archive.to_str().unwrap()).is_err()
        );
        std::fs::write(folder.join("Containerfile"), "").unwrap();
        std::fs::write(&archive, "").unwrap();
        assert_eq!(name(folder.join(".").to_str().unwrap()), "web-app");
        assert_eq!(name(archive.to_str().unwrap()), "bot");
    }
}
