//! The operator's verbs: kept runtimes, the snapshot key, and checking what is stored.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use hibernal_api::hibernal::{Damage, Runtime};

use super::output::note;
use super::{Connection, Output, tables};

pub async fn list_runtimes(api: &Connection, output: Output) -> Result<()> {
    let reply = api.runtimes().await?;
    let row = |runtime: &Runtime| {
        vec![
            runtime.name.clone(),
            if runtime.current { "yes" } else { "no" }.into(),
            runtime.snapshots.to_string(),
        ]
    };
    output.print(&reply, || tables::render(&["NAME", "CURRENT", "SNAPSHOTS"], reply.runtimes.iter().map(row)))
}

pub async fn delete_runtime(api: &Connection, name: &str, output: Output) -> Result<()> {
    let runtime = api.retire_runtime(name).await?;
    output.print(&runtime, || format!("runtime {name:?} deleted\n"))?;
    if runtime.snapshots > 0 {
        note(format_args!("Snapshots that will now restore without their memory: {}.", runtime.snapshots));
    }
    Ok(())
}

pub async fn check(api: &Connection, output: Output) -> Result<()> {
    let reply = api.check_storage().await?;
    let row = |it: &Damage| {
        let generation = if it.generation > 0 { it.generation.to_string() } else { "-".into() };
        vec![it.kind.clone(), it.atespace.clone(), it.name.clone(), generation, it.problem.clone()]
    };
    output.print(&reply, || match reply.damage[..] {
        [] => format!("{} records checked: all that they need is whole\n", reply.checked),
        _ => tables::render(
            &["KIND", "ATESPACE", "NAME", "GENERATION", "PROBLEM"],
            reply.damage.iter().map(row),
        ),
    })?;
    let affected: HashSet<_> = reply.damage.iter().map(|it| (&it.kind, &it.atespace, &it.name)).collect();
    ensure!(
        affected.is_empty(),
        "{} of {} records need data that is missing or damaged",
        affected.len(),
        reply.checked
    );
    Ok(())
}

pub async fn rotate_key(api: &Connection, output: Output) -> Result<()> {
    let reply = api.rotate_key().await?;
    output.print(&reply, || format!("key rotated; snapshot keys wrapped anew: {}\n", reply.rewrapped))?;
    note(format_args!("Back up {} on the server again, together with the database.", reply.key_file));
    Ok(())
}
