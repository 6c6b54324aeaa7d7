//! `init`: the files that a cluster's control replicas share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hibernal_control::KeyFile;
use hibernal_store::Store;

use super::credentials::{Credentials, KEY_FILE};
use super::data_dir::{DataDir, Readers};
use crate::client::output::emit;

#[derive(clap::Args)]
pub struct InitOptions {
    /// Files that are already there are kept
    dir: PathBuf,
    /// Add a master key to snapshot.keys, for the next `hibernal rotate key`
    #[arg(long, conflicts_with = "drop_old_keys")]
    add_key: bool,
    /// Remove from snapshot.keys the earlier master keys that the database no longer needs
    #[arg(long, requires = "database")]
    drop_old_keys: bool,
    /// The cluster's PostgreSQL, for --drop-old-keys
    #[arg(long, value_name = "URL", env = "HIBERNAL_DATABASE_URL", hide_env_values = true)]
    database: Option<String>,
}

pub fn run(options: InitOptions) -> Result<()> {
    let file = options.dir.join(KEY_FILE);
    let shown = file.display();
    if options.add_key {
        let id = KeyFile::add_key(&file)?;
        emit(format!(
            "added the key {id}; back {shown} up, give it to every replica, and run `hibernal rotate key`\n"
        ))
    } else if let Some(url) = options.database.filter(|_| options.drop_old_keys) {
        let dropped = tokio::runtime::Runtime::new()?.block_on(async {
            let store = Store::connect(url.trim()).await.context("cannot open the database")?;
            anyhow::Ok(KeyFile::drop_old_keys(&file, &store).await?)
        })?;
        emit(format!("old keys removed from {shown}: {dropped}\n"))
    } else {
        let dir = DataDir::claim(&options.dir)?;
        Credentials::make(&dir)?;
        dir.read_or_make(KEY_FILE, Readers::Root, || Ok(KeyFile::new_contents()))?;
        let shown = dir.release()?.display().to_string();
        emit(format!(
            "{shown} holds the cluster's credentials; back it up, since no snapshot opens without {KEY_FILE}\n"
        ))
    }
}
