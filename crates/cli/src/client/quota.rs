//! Verbs on an atespace's quota.

use anyhow::{Context, Result};
use clap::{ArgGroup, Args};
use hibernal_api::ate::Quota;
use hibernal_api::hibernal::{GetQuotaRequest, QuotaStatus, SetQuotaRequest};
use hibernal_api::names::Label;
use hibernal_api::quantity::parse_bytes;

use super::{Connection, Output, calls, tables};

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct UpdateArgs {
    /// The atespace that it limits
    #[arg(short, long)]
    atespace: Label,
    /// How many actors it may hold
    #[arg(long, group = "change", value_name = "COUNT")]
    actors: Option<u32>,
    /// The sum of its running actors' memory limits, as in 8Gi
    #[arg(long, group = "change", value_name = "QUANTITY", value_parser = parse_bytes)]
    memory: Option<i64>,
    /// The size of its snapshots in storage
    #[arg(long, group = "change", value_name = "QUANTITY", value_parser = parse_bytes)]
    stored: Option<i64>,
    /// Go back to the server's default
    #[arg(long, group = "change", conflicts_with_all = ["actors", "memory", "stored"])]
    default: bool,
}

pub async fn get(api: &Connection, atespace: &Label, output: Output) -> Result<()> {
    show(status(api, atespace).await?, output)
}

pub async fn update(api: &Connection, args: UpdateArgs, output: Output) -> Result<()> {
    let old = status(api, &args.atespace).await?.limit.unwrap_or_default();
    let quota = (!args.default).then_some(Quota {
        actors: args.actors.map_or(old.actors, i64::from),
        memory_bytes: args.memory.unwrap_or(old.memory_bytes),
        stored_bytes: args.stored.unwrap_or(old.stored_bytes),
    });
    let request = SetQuotaRequest { atespace: Some(calls::global(&args.atespace)), quota };
    let reply = api.hibernal().set_quota(request).await;
    show(reply.with_context(|| format!("cannot update the quota of {}", args.atespace))?.into_inner(), output)
}

async fn status(api: &Connection, atespace: &Label) -> Result<QuotaStatus> {
    let reply = api.hibernal().get_quota(GetQuotaRequest { atespace: Some(calls::global(atespace)) }).await;
    Ok(reply.with_context(|| format!("cannot get the quota of {atespace}"))?.into_inner())
}

fn show(status: QuotaStatus, output: Output) -> Result<()> {
    let (used, limit) = (status.used.unwrap_or_default(), status.limit.unwrap_or_default());
    let bytes = |count: i64| indicatif::HumanBytes(count.unsigned_abs()).to_string();
    let row = |name: &str, used, limit, shown: fn(i64) -> String| {
        vec![name.into(), shown(used), if limit == 0 { tables::NONE.into() } else { shown(limit) }]
    };
    let rows = [
        row("actors", used.actors, limit.actors, |count| count.to_string()),
        row("memory", used.memory_bytes, limit.memory_bytes, bytes),
        row("stored", used.stored_bytes, limit.stored_bytes, bytes),
    ];
    output.print(&status, || tables::render(&["QUOTA", "USED", "LIMIT"], rows))
}
