//! The kept programs that restore memory, on every node and in storage.

use hibernal_api::hibernal::Runtime;
use hibernal_api::node::Instance;
use tonic::Status;

use crate::Control;
use crate::errors::{OnRecord, Result};

impl Control {
    pub(crate) async fn list_runtimes(&self) -> Result<Vec<Runtime>> {
        let mut runtimes = self.kept_runtimes().await?;
        for runtime in &mut runtimes {
            runtime.snapshots = self.store.count_snapshots_needing(&runtime.name).await.or_internal()?;
        }
        Ok(runtimes)
    }

    /// Every node is asked first, since the first to retire it takes it out of storage.
    pub(crate) async fn retire_runtime(&self, name: String) -> Result<Runtime> {
        let snapshots = self.store.count_snapshots_needing(&name).await.or_internal()?;
        match self.kept_runtimes().await?.iter().find(|it| it.name == name) {
            Some(kept) if kept.current => {
                return Err(Status::failed_precondition(format!("{name} is the current one")));
            }
            Some(_) => {}
            // One that has been lost is retired so that its actors can wake.
            None if snapshots > 0 => {}
            None => return Err(Status::not_found(format!("runtime {name} does not exist"))),
        }
        for instances in self.fleet.each(|node| async move { node.instances().await }).await {
            if let Some(Instance { actor, .. }) = instances?.iter().find(|it| runs_on(it, &name)) {
                return Err(Status::failed_precondition(format!(
                    "actor {} is running on it; suspend it",
                    actor.key
                )));
            }
        }
        let named = &name;
        let retired = self.fleet.each(|node| async move { node.retire_runtime(named).await }).await;
        retired.into_iter().collect::<Result<()>>()?;
        Ok(Runtime { name, current: false, snapshots })
    }

    /// One is current if it is any node's. Each node lists those in storage, so one answer is enough.
    async fn kept_runtimes(&self) -> Result<Vec<Runtime>> {
        let (mut runtimes, mut failure) = (Vec::new(), Status::unavailable("no worker is available"));
        for answer in self.fleet.each(|node| async move { node.runtimes().await }).await {
            match answer {
                Ok(kept) => runtimes.extend(kept),
                Err(error) => failure = error,
            }
        }
        runtimes.sort_by_cached_key(|it| (it.name.clone(), !it.current));
        runtimes.dedup_by(|a, b| a.name == b.name);
        if runtimes.is_empty() { Err(failure) } else { Ok(runtimes) }
    }
}

fn runs_on(instance: &Instance, name: &str) -> bool {
    let digest = name.split_once('-').unwrap_or_default().1;
    instance.runtime.version.iter().flat_map(|it| &it.attributes).any(|attribute| attribute.value == digest)
}
