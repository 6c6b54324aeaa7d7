//! Creating templates from a manifest, and following their golden builds.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hibernal_api::admit::{Gates, admit};
use hibernal_api::ate::{self, ActorTemplate, GoldenSnapshotMode, GoldenSnapshotStatus, ObjectRef};
use hibernal_api::manifest::Document;
use tokio::time::{Instant, sleep};

use super::connection::with_preview;
use super::grammar::Query;
use super::input::ManifestFile;
use super::output::{explain, note};
use super::progress::Progress;
use super::{Connection, Options, Output, calls};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Room for a slow pull on top of the longest probe timeout.
const MAX_WAIT: Duration = Duration::from_hours(3);

#[derive(clap::Args)]
pub struct CreateArgs {
    #[command(flatten)]
    file: ManifestFile,
    /// Wait until each golden snapshot is ready, and fail if one cannot be built
    #[arg(long)]
    wait: bool,
}

pub async fn create(options: &Options, args: CreateArgs, output: Output) -> Result<()> {
    let templates = read_valid(&args, options.preview)?;
    let api = options.connect().await?;
    let mut created: Vec<ActorTemplate> = Vec::new();
    for Document { message, origin } in templates {
        let result = api.create_template(message).await.map_err(|error| origin.locate(&explain(&error)));
        if result.is_err() {
            for earlier in &created {
                note(format_args!("created template {}", calls::path(&calls::reference(&earlier.metadata))));
            }
        }
        created.push(result?);
    }
    if args.wait {
        for template in &mut created {
            *template = wait_for_golden(&api, &calls::reference(&template.metadata)).await?;
        }
    }
    if created.len() == 1 { output.one(created.remove(0)) } else { output.list(created) }
}

/// The templates, once all have passed the rules that need no server.
fn read_valid(args: &CreateArgs, preview: bool) -> Result<Vec<Document<ActorTemplate>>> {
    let documents = args.file.all::<ActorTemplate>()?;
    let mut names = HashSet::new();
    for Document { message, origin } in &documents {
        let request = ate::CreateActorTemplateRequest { actor_template: Some(message.clone()) };
        admit(with_preview(tonic::Request::new(request), preview), &Gates::all())
            .map_err(|status| origin.locate(status.message()))?;
        let name = calls::path(&calls::reference(&message.metadata));
        if !names.insert(name.clone()) {
            bail!(origin.locate(&format!("template {name} is defined twice; rename or remove one")));
        }
    }
    Ok(documents)
}

pub async fn get(api: &Connection, query: Query, output: Output) -> Result<()> {
    match query.named() {
        Some(name) => output.one(api.template(&name).await?),
        None => output.list(api.templates(query.within.atespace()).await?),
    }
}

pub async fn wait_for_golden(api: &Connection, name: &ObjectRef) -> Result<ActorTemplate> {
    let path = calls::path(name);
    let mut progress = Progress::new(format!("template {path}"));
    let deadline = Instant::now() + MAX_WAIT;
    while Instant::now() < deadline {
        let template = api.template(name).await?;
        let golden = golden(&template);
        let error = golden.error_message;
        ensure!(error.is_empty(), "cannot build the golden snapshot of template {path}: {error}");
        if golden.golden_tag.is_some() || golden_is_disabled(&template) {
            return Ok(template);
        }
        progress.report(golden.progress);
        sleep(POLL_INTERVAL).await;
    }
    bail!("the golden snapshot of template {path} is still being built; follow it with `get actor-template`")
}

pub fn golden(template: &ActorTemplate) -> GoldenSnapshotStatus {
    template.status.clone().and_then(|status| status.golden_snapshot_status).unwrap_or_default()
}

pub fn golden_is_disabled(template: &ActorTemplate) -> bool {
    let config = template.snapshot_config.as_ref().and_then(|config| config.golden_snapshot_config);
    config.is_some_and(|config| config.mode() == GoldenSnapshotMode::Disabled)
}
