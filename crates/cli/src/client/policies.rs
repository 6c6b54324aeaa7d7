//! Verbs on egress policies and access policies.

use anyhow::{Result, anyhow, bail};
use clap::Args;
use hibernal_api::ate::{AccessPolicy, DeleteOptions, EgressPolicy, ResourceMetadata};
use hibernal_api::manifest::{Document, Origin};
use hibernal_api::names::{Label, ONLY_NAME};
use tonic::Code;

use super::calls::{self, Write};
use super::grammar::Named;
use super::input::ManifestFile;
use super::output::explain;
use super::{Connection, Output, tables};

#[derive(Args)]
pub struct WriteArgs<Owner: Args> {
    #[command(flatten)]
    owner: Owner,
    #[command(flatten)]
    file: ManifestFile,
}

#[derive(Args)]
pub struct DeleteArgs<Owner: Args> {
    #[command(flatten)]
    owner: Owner,
    /// Only if it still has this uid
    #[arg(long)]
    uid: Option<String>,
    /// Only if it still has this version
    #[arg(long, value_parser = clap::value_parser!(i64).range(1..))]
    version: Option<i64>,
}

impl<Owner: Args> DeleteArgs<Owner> {
    fn options(&self) -> DeleteOptions {
        DeleteOptions { uid: self.uid.clone().unwrap_or_default(), version: self.version.unwrap_or_default() }
    }
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Scope {
    /// The policy of this atespace
    #[arg(short, long)]
    atespace: Option<Label>,
    /// The policy that holds in every atespace
    #[arg(long)]
    global: bool,
}

pub async fn write_egress(
    api: &Connection,
    write: Write,
    args: WriteArgs<Named>,
    output: Output,
) -> Result<()> {
    let Document::<EgressPolicy> { mut message, origin } = args.file.one()?;
    complete(&mut message.metadata, args.owner.atespace.as_str(), write, &origin)?;
    let written = api.write_egress_policy(write, args.owner.to_ref(), message).await;
    show_egress(&args.owner, written.map_err(|error| locate(error, &origin))?, output)
}

pub async fn get_egress(api: &Connection, actor: Named, output: Output) -> Result<()> {
    show_egress(&actor, api.egress_policy(&actor.to_ref()).await?, output)
}

pub async fn delete_egress(api: &Connection, args: DeleteArgs<Named>, output: Output) -> Result<()> {
    let policy = api.delete_egress_policy(&args.owner.to_ref(), args.options()).await?;
    output.print(&policy, || format!("egress-policy of actor \"{}\" deleted\n", args.owner.name))
}

fn show_egress(actor: &Named, policy: EgressPolicy, output: Output) -> Result<()> {
    let ResourceMetadata { atespace, version, create_time, .. } = policy.metadata.clone().unwrap_or_default();
    let (rules, age) = (policy.rules.len().to_string(), tables::since(create_time));
    let row = vec![atespace, actor.name.to_string(), rules, version.to_string(), age];
    output.print(&policy, || tables::render(&["ATESPACE", "ACTOR", "RULES", "VERSION", "AGE"], [row]))
}

pub async fn write_access(
    api: &Connection,
    write: Write,
    args: WriteArgs<Scope>,
    output: Output,
) -> Result<()> {
    let Document::<AccessPolicy> { mut message, origin } = args.file.one()?;
    complete(&mut message.metadata, "", write, &origin)?;
    let written = api.write_access_policy(write, args.owner.atespace.as_ref(), message).await;
    show_access(written.map_err(|error| locate(error, &origin))?, output)
}

pub async fn get_access(api: &Connection, scope: Scope, output: Output) -> Result<()> {
    show_access(api.access_policy(scope.atespace.as_ref()).await?, output)
}

pub async fn delete_access(api: &Connection, args: DeleteArgs<Scope>, output: Output) -> Result<()> {
    let Some(atespace) = &args.owner.atespace else {
        bail!("the global access policy cannot be deleted; update it to have no bindings");
    };
    let policy = api.delete_access_policy(atespace, args.options()).await?;
    output.print(&policy, || format!("access-policy of atespace \"{atespace}\" deleted\n"))
}

fn show_access(policy: AccessPolicy, output: Output) -> Result<()> {
    let rows = policy.bindings.iter().flat_map(|binding| {
        binding.members.iter().map(|member| vec![binding.role.clone(), tables::or_none(member)])
    });
    output.print(&policy, || tables::render(&["ROLE", "MEMBER"], rows))
}

/// Fills in what the command line has already said.
fn complete(
    metadata: &mut Option<ResourceMetadata>,
    atespace: &str,
    write: Write,
    origin: &Origin,
) -> Result<()> {
    let metadata = metadata.get_or_insert_default();
    if write == Write::Update && (metadata.uid.is_empty() || metadata.version == 0) {
        bail!(
            origin
                .locate("an update needs metadata.uid and metadata.version; edit what `get -o yaml` prints")
        );
    }
    for (field, value) in [(&mut metadata.name, ONLY_NAME), (&mut metadata.atespace, atespace)] {
        if field.is_empty() {
            *field = value.into();
        }
    }
    Ok(())
}

fn locate(error: anyhow::Error, origin: &Origin) -> anyhow::Error {
    match calls::code(&error) {
        Some(Code::InvalidArgument) => anyhow!(origin.locate(&explain(&error))),
        _ => error.context("cannot write the policy"),
    }
}
