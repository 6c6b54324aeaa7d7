//! `top`, and `top actors`.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::Args;
use hibernal_api::hibernal::{ListUsageRequest, ListUsageResponse, Usage};
use hibernal_api::names::Label;
use tonic::Code;

use super::grammar::Top;
use super::output::emit;
use super::{Connection, Output, calls, tables, worker};

/// Between the two samples that give the CPU's rate.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct TopArgs {
    #[command(subcommand)]
    noun: Option<Top>,
    #[command(flatten)]
    among: Among,
}

#[derive(Args)]
pub struct Query {
    /// Leave out to list all that run
    #[arg(requires = "atespace")]
    name: Option<Label>,
    #[command(flatten)]
    among: Among,
}

#[derive(Args)]
struct Among {
    /// The atespace to look in [default: every one if you may, or else your own]
    #[arg(short, long)]
    atespace: Option<Label>,
    /// List every atespace
    #[arg(short = 'A', long, conflicts_with = "atespace")]
    all_atespaces: bool,
}

pub async fn top(api: &Connection, TopArgs { noun, among }: TopArgs, output: Output) -> Result<()> {
    ensure!(
        noun.is_none() || among.atespace.is_none() && !among.all_atespaces,
        "put -a and -A after the noun"
    );
    match noun {
        Some(Top::Worker(query)) => worker::top(api, query, output).await,
        Some(Top::Actor(query)) => actors(api, query, output).await,
        None => actors(api, Query { name: None, among }, output).await,
    }
}

async fn actors(api: &Connection, Query { name, among }: Query, output: Output) -> Result<()> {
    let text = |label: &Option<Label>| label.as_ref().map(Label::to_string).unwrap_or_default();
    let mut request = ListUsageRequest { atespace: text(&among.atespace), name: text(&name) };
    let mut first = sample(api, &request).await;
    let is_denied = first.as_ref().is_err_and(|error| calls::code(error) == Some(Code::PermissionDenied));
    if is_denied && among.atespace.is_none() && !among.all_atespaces {
        request.atespace = api.own_atespace().await?.to_string();
        first = sample(api, &request).await;
    }
    let first = first?;
    let columns = ["ATESPACE", "NAME", "CPU", "CPU LIMIT", "MEMORY", "MEMORY LIMIT", "DISK"];
    if output != Output::Table || first.actors.is_empty() {
        return output.print(&first, || tables::render(&columns, []));
    }
    tokio::time::sleep(INTERVAL).await;
    let earlier: HashMap<_, _> = first.actors.iter().map(|usage| (&usage.actor, usage)).collect();
    let rated = |usage: Usage| (earlier.get(&usage.actor).and_then(|it| cpu_percent(it, &usage)), usage);
    let mut busiest: Vec<_> = sample(api, &request).await?.actors.into_iter().map(rated).collect();
    busiest.sort_by_key(|(percent, usage)| std::cmp::Reverse((*percent, usage.memory_bytes)));
    emit(tables::render(&columns, busiest.into_iter().map(row)))
}

async fn sample(api: &Connection, request: &ListUsageRequest) -> Result<ListUsageResponse> {
    Ok(api.hibernal().list_usage(request.clone()).await.context("cannot list what actors use")?.into_inner())
}

/// Of one core. `None` if the actor has had a new sandbox in between.
fn cpu_percent(earlier: &Usage, later: &Usage) -> Option<u32> {
    let cpu = |usage: &Usage| Duration::try_from(usage.cpu_time?).ok();
    let time = |usage: &Usage| SystemTime::try_from(usage.time?).ok();
    let elapsed = time(later)?.duration_since(time(earlier)?).ok().filter(|it| !it.is_zero())?;
    Some((cpu(later)?.checked_sub(cpu(earlier)?)?.div_duration_f64(elapsed) * 100.0).round() as u32)
}

fn row((percent, usage): (Option<u32>, Usage)) -> Vec<String> {
    let (actor, limits) = (usage.actor.unwrap_or_default(), usage.limits.unwrap_or_default());
    let mebibytes = |bytes: i64| format!("{}Mi", bytes >> 20);
    vec![
        actor.atespace,
        actor.name,
        percent.map_or(tables::NONE.into(), |percent| format!("{percent}%")),
        format!("{}%", limits.cpu_millicores as f64 / 10.0),
        mebibytes(usage.memory_bytes),
        mebibytes(limits.memory_bytes),
        mebibytes(usage.disk_bytes),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(seconds: i64, cpu_seconds: i64) -> Usage {
        Usage {
            time: Some(prost_types::Timestamp { seconds, nanos: 0 }),
            cpu_time: Some(prost_types::Duration { seconds: cpu_seconds, nanos: 0 }),
            ..Default::default()
        }
    }

    #[test]
    fn the_rate_comes_from_the_samples_own_times() {
        assert_eq!(cpu_percent(&usage(10, 7), &usage(12, 10)), Some(150));
        assert_eq!(cpu_percent(&usage(10, 7), &usage(12, 1)), None);
        assert_eq!(cpu_percent(&usage(10, 7), &usage(10, 8)), None);
    }
}
