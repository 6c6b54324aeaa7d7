//! `cp`: a file or tree goes either way as a tar archive, which is never held whole.

mod download;
mod place;
mod remote;
mod unpack;
mod upload;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::names::Label;

use super::Options;
use super::container::ContainerArgs;
pub use remote::Remote;

#[derive(clap::Args)]
pub struct CopyArgs {
    /// ACTOR:PATH, a path here, or - for a tar archive on standard input
    source: PathBuf,
    /// A path here, ACTOR:PATH, or - for a tar archive on standard output
    destination: PathBuf,
    #[command(flatten)]
    within: ContainerArgs,
    /// Who owns what is copied in, and whose home ~ is [default: the image's user]
    #[arg(short, long)]
    user: Option<String>,
    /// If the source is a link, copy what it leads to
    #[arg(short = 'L', long)]
    follow_link: bool,
    /// Give what is copied in the owners that it has here, or in the archive
    #[arg(long, conflicts_with = "user")]
    archive: bool,
}

pub async fn copy(options: &Options, args: CopyArgs) -> Result<()> {
    let CopyArgs { source, destination, follow_link, .. } = &args;
    let remote = async |actor: Label| {
        let (container, user) = (args.within.of(&actor), args.user.clone().unwrap_or_default());
        anyhow::Ok(Remote { api: options.connect().await?, container, user })
    };
    let copied = match (in_actor(source)?, in_actor(destination)?) {
        (None, Some((actor, path))) if source == "-" => {
            options.reserve_stdin()?;
            remote(actor).await?.upload_stdin(path, args.archive).await
        }
        (None, Some((actor, path))) => {
            remote(actor).await?.upload(source, path, *follow_link, args.archive).await
        }
        (Some(_), None) if args.archive => bail!("what is copied out belongs to you; leave out --archive"),
        (Some((actor, path)), None) if destination == "-" => {
            remote(actor).await?.download_to_stdout(path, *follow_link).await
        }
        (Some((actor, path)), None) => remote(actor).await?.download(path, destination, *follow_link).await,
        (None, None) => bail!("write the source or the destination as ACTOR:PATH"),
        (Some(_), Some(_)) => {
            bail!("only one side can be in an actor; pipe `cp A:PATH -` into `cp - B:DIRECTORY`")
        }
    };
    copied.with_context(|| format!("cannot copy {} to {}", source.display(), destination.display()))
}

/// A path here may hold a colon too, after a slash or a leading dot.
fn in_actor(argument: &Path) -> Result<Option<(Label, &Path)>> {
    let bytes = argument.as_os_str().as_bytes();
    let Some(colon) = bytes.iter().position(|&byte| byte == b':') else { return Ok(None) };
    let (name, path) = (String::from_utf8_lossy(&bytes[..colon]), &bytes[colon + 1..]);
    if name.starts_with('.') || name.contains('/') {
        return Ok(None);
    }
    let actor = name.parse().with_context(|| format!("put ./ before {argument:?} if it is a path here"))?;
    ensure!(!path.is_empty(), "give a path after `{name}:`; `{name}:.` is its working directory");
    Ok(Some((actor, path_of(path))))
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
