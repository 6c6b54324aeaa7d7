//! The operator's verbs: kept runtimes and the snapshot key.

use anyhow::Result;
use hibernal_api::hibernal::Runtime;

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

pub async fn rotate_key(api: &Connection, output: Output) -> Result<()> {
    let reply = api.rotate_key().await?;
    output.print(&reply, || format!("key rotated; snapshot keys wrapped anew: {}\n", reply.rewrapped))?;
    note(format_args!("Back up {} on the server again, together with the database.", reply.key_file));
    Ok(())
}
