//! `create e2b-template`.

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::{self, ActorTemplate, ObjectRef};
use hibernal_api::names::Label;
use tonic::Code;

use super::calls::{self, unless};
use super::output::{explain, note};
use super::run::{self, Source};
use super::{Connection, template};

#[derive(clap::Args)]
pub struct TemplateArgs {
    /// A reference, an OCI layout or archive, or a folder with a Dockerfile or Containerfile
    image: String,
    /// The template's name, which is its id to E2B's SDKs
    #[arg(long, default_value = "base")]
    name: Label,
    /// Its atespace, created if need be
    #[arg(short, long, default_value = "default")]
    atespace: Label,
    /// The memory limit
    #[arg(long, default_value = "1Gi", value_parser = run::memory)]
    memory: i64,
    /// The CPU limit, such as 2 or 500m
    #[arg(long, default_value = "2", value_parser = run::cpu)]
    cpu: i64,
}

/// Asked for again, it finds the template that it made.
pub async fn create_template(api: &Connection, args: TemplateArgs) -> Result<ActorTemplate> {
    let name = ObjectRef { atespace: args.atespace.to_string(), name: args.name.to_string() };
    let image = Source::of(&args.image)?.obtain(api, &args.name).await?.reference;
    let limits = ate::Resources { cpu_millicores: args.cpu, memory_bytes: args.memory, ..Default::default() };
    let wanted = ActorTemplate {
        metadata: calls::metadata(&name),
        containers: vec![ate::Container {
            name: "main".into(),
            image,
            guest_only: true,
            ..Default::default()
        }],
        resources: Some(ate::ResourceRequirements { limits: Some(limits) }),
        ..Default::default()
    };
    api.ensure_atespace(&args.atespace).await?;
    let created = unless(Code::AlreadyExists, api.create_template(wanted.clone()).await)
        .context("cannot create the template")?;
    ensure!(
        created.is_some() || essence(&api.template(&name).await?) == essence(&wanted),
        "template {} exists, and differs; choose another --name, or first: hibernal delete actor-template {} -a {}",
        calls::path(&name),
        args.name,
        args.atespace
    );
    let built = template::wait_for_golden(api, &name).await;
    if built.is_err()
        && created.is_some()
        && let Err(error) = api.delete_template(&name).await
    {
        note(format_args!("warning: {}", explain(&error)));
    }
    built
}

/// What the arguments decide. The server fills in the rest.
fn essence(template: &ActorTemplate) -> impl PartialEq + use<> {
    let containers: Vec<_> = template.containers.iter().map(|it| (it.image.clone(), it.guest_only)).collect();
    let limits = template.resources.as_ref().and_then(|resources| resources.limits.as_ref());
    (containers, limits.map(|limits| (limits.cpu_millicores, limits.memory_bytes)))
}
