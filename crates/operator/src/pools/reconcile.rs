//! Keeping each pool's objects, its status, and the finalizers of the SandboxConfigs in use.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::resources::{POOL_LABEL, PoolSpec, SANDBOX_CONFIG, WORKER_POOL};
use super::{Pools, configs, deployment};
use crate::machinery::conditions::{Unmet, condition};
use crate::machinery::mirror::Mirror;
use crate::machinery::objects::is_deleting;
use crate::machinery::pace::{PERIOD, Pace};

struct Pass<'a> {
    configs: &'a [Arc<DynamicObject>],
    /// The names of the SandboxConfigs that some pool needs.
    in_use: HashSet<String>,
    /// What each pool, by uid, was last given, and when. One busy pool must not rewrite all the others.
    applied: &'a mut HashMap<Option<String>, (Value, Instant)>,
}

impl Pools {
    pub(super) async fn keep_pools(
        &self,
        mut pace: Pace,
        pools: &Mirror,
        configs: &Mirror,
        deployments: &[(&str, Mirror)],
    ) -> Infallible {
        let mut applied = HashMap::<_, (_, Instant)>::new();
        loop {
            let mut faults = Vec::new();
            applied.retain(|_, (_, when)| when.elapsed() < PERIOD);
            if let Some((pools, configs)) = pools.all().zip(configs.all()) {
                let deployments: Vec<_> =
                    deployments.iter().filter_map(|(_, it)| it.all()).flatten().collect();
                let mut pass = Pass { configs: &configs, in_use: HashSet::new(), applied: &mut applied };
                for pool in pools.iter().filter(|pool| !is_deleting(pool)) {
                    let (namespace, name) = (pool.namespace(), pool.name_any());
                    let own =
                        deployments.iter().find(|it| it.namespace() == namespace && it.name_any() == name);
                    let kept = self.keep_pool(pool, own.map(AsRef::as_ref), &mut pass).await;
                    let whose = || format!("WorkerPool {}/{name}", namespace.unwrap_or_default());
                    faults.extend(kept.with_context(whose).err());
                }
                let all = SANDBOX_CONFIG.all(&self.operator.client);
                for config in configs.iter().filter(|it| !pass.in_use.contains(&it.name_any())) {
                    faults.extend(all.set_finalizer(config, configs::FINALIZER, false).await.err());
                }
            }
            pace.rest(faults, PERIOD).await;
        }
    }

    async fn keep_pool(
        &self,
        pool: &DynamicObject,
        deployment: Option<&DynamicObject>,
        pass: &mut Pass<'_>,
    ) -> Result<()> {
        let client = &self.operator.client;
        let earlier = &pool.data["status"]["sandboxClasses"][0];
        let last = earlier["configRef"]["name"].as_str().and_then(|name| configs::named(pass.configs, name));
        // Until the status names another, which the next pass sees.
        pass.in_use.extend(last.map(ResourceExt::name_any));
        let spec = PoolSpec::deserialize(&pool.data["spec"]).context("cannot read its spec")?;
        let [class] = &spec.sandbox_classes;

        // A config is used only once its finalizer is on. Until then, the pool stays on its last.
        let resolved = configs::resolve(class, pass.configs);
        let (mut config, mut pending) = (last, None);
        if let Ok(wanted) = resolved {
            pass.in_use.insert(wanted.name_any());
            let is_held = SANDBOX_CONFIG.all(client).set_finalizer(wanted, configs::FINALIZER, true).await?;
            *(if is_held { &mut config } else { &mut pending }) = Some(wanted);
        }

        let (mut written, mut unserved) = (Ok(()), None);
        match self.runtime_flags(pool, &spec, config) {
            Ok(flags) => written = self.write_objects(pool, &spec, flags, deployment, pass).await,
            Err(unmet) => unserved = Some(unmet),
        }
        let unserved =
            unserved.or_else(|| Some(Unmet::new("WriteFailed", format!("{:#}", written.as_ref().err()?))));

        let conditions = [("Resolved", resolved.as_ref().err()), ("Served", unserved.as_ref())]
            .map(|(name, unmet)| condition(pool, &earlier["conditions"], name, unmet));
        let mut class = json!({"name": class.name, "conditions": conditions});
        for (field, config) in [("configRef", config), ("pendingConfigRef", pending)] {
            if let Some(config) = config {
                class[field] = json!({"name": config.name_any()});
            }
        }
        let count = |field| deployment.and_then(|it| it.data["status"][field].as_u64()).unwrap_or_default();
        let status = json!({
            "replicas": count("replicas"),
            "readyReplicas": count("readyReplicas"),
            "selector": format!("{POOL_LABEL}={}", pool.name_any()),
            "sandboxClasses": [class],
        });
        if status != pool.data["status"] {
            WORKER_POOL
                .within(client, &pool.namespace().unwrap_or_default())
                .change_status(pool, status)
                .await?;
        }
        written
    }

    /// Or why the pool is given no Pods. Those that it has are then left as they are.
    fn runtime_flags(
        &self,
        pool: &DynamicObject,
        spec: &PoolSpec,
        config: Option<&DynamicObject>,
    ) -> Result<Vec<String>, Unmet> {
        let namespace = pool.namespace().unwrap_or_default();
        let account = spec.template.account();
        if !self.settings.accounts.iter().any(|it| it.0 == namespace && it.1 == account) {
            let message = format!(
                "workers may not run as {namespace}/{account}; list it in the chart's workers.otherNamespaces \
                 and workers.accounts"
            );
            return Err(Unmet::new("AccountNotAllowed", message));
        }
        configs::runtime_flags(
            config.ok_or_else(|| Unmet::new("NotResolved", "it has no SandboxConfig yet"))?,
        )
    }

    async fn write_objects(
        &self,
        pool: &DynamicObject,
        spec: &PoolSpec,
        runtime_flags: Vec<String>,
        deployment: Option<&DynamicObject>,
        pass: &mut Pass<'_>,
    ) -> Result<()> {
        let objects = deployment::objects(pool, spec, runtime_flags, &self.settings);
        // With the Deployment's generation, so that another's change to it is undone at once.
        let generation = deployment.and_then(|it| it.metadata.generation);
        let wanted = json!([generation, objects.each_ref().map(|(.., fields)| fields)]);
        if pass.applied.get(&pool.uid()).is_some_and(|(applied, _)| *applied == wanted) {
            return Ok(());
        }
        let namespace = pool.namespace().unwrap_or_default();
        for (kind, name, fields) in objects {
            kind.within(&self.operator.client, &namespace).apply(&name, fields).await?;
        }
        pass.applied.insert(pool.uid(), (wanted, Instant::now()));
        Ok(())
    }
}
