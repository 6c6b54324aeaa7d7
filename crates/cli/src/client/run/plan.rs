//! The template that `run` makes. Its name comes from its content, so an unchanged one is found again.

use std::collections::BTreeMap;

use hibernal_api::ate::{self, ActorTemplate, GoldenSnapshotMode, ObjectRef};
use hibernal_api::names::{ActorKey, MAX_LABEL_LENGTH};
use prost::Message;

use super::RunArgs;
use super::egress::Egress;
use crate::client::calls;

const HASH_DIGITS: usize = 8;
/// An unknown image gets longer to start than the API's default allows.
const PROBE_TIMEOUT_SECONDS: i32 = 60;

pub fn template(
    actor: &ActorKey,
    image: String,
    port: Option<u16>,
    args: &RunArgs,
    egress: &Egress,
) -> ActorTemplate {
    // The last value of a variable wins, and their order does not change the name.
    let env: BTreeMap<_, _> = args.env.iter().map(|variable| (&variable.name, variable)).collect();
    let container = ate::Container {
        name: "main".into(),
        image,
        args: args.command.clone(),
        env: env.into_values().cloned().chain(egress.placeholders()).collect(),
        wakeup_probe: port.map(|port| ate::WakeupProbe {
            tcp_socket: Some(ate::TcpSocketAction { port: port.into() }),
            timeout_seconds: PROBE_TIMEOUT_SECONDS,
            ..Default::default()
        }),
        volume_mounts: vec![ate::VolumeMount { name: "data".into(), mount_path: "/data".into() }],
        ..Default::default()
    };
    let data =
        ate::Volume { name: "data".into(), durable_dir: Some(Default::default()), ..Default::default() };
    let limits = ate::Resources { cpu_millicores: args.cpu, memory_bytes: args.memory, ..Default::default() };
    // With no probe, nothing tells when the workload is ready for its snapshot.
    let golden = if port.is_some() { GoldenSnapshotMode::Enabled } else { GoldenSnapshotMode::Disabled };
    let mut template = ActorTemplate {
        metadata: calls::metadata(&actor.to_ref()),
        containers: vec![container],
        volumes: vec![data],
        resources: Some(ate::ResourceRequirements { limits: Some(limits) }),
        snapshot_config: Some(ate::SnapshotConfig {
            golden_snapshot_config: Some(ate::GoldenSnapshotConfig { mode: golden.into() }),
            ..Default::default()
        }),
        default_egress_policy: (!egress.rules.is_empty())
            .then(|| ate::EgressPolicyTemplate { rules: egress.rules.clone() }),
        ..Default::default()
    };
    let name = hashed_name(actor.name.as_str(), &template.encode_to_vec());
    template.metadata.get_or_insert_default().name = name;
    template
}

pub fn hashed_name(stem: &str, content: &[u8]) -> String {
    prefix(stem) + &blake3::hash(content).to_hex()[..HASH_DIGITS]
}

/// Whether [`template`] could have made a template of this name for this actor.
pub fn is_ours(template: &ObjectRef, actor: &ActorKey) -> bool {
    let is_hash = |rest: &str| rest.len() == HASH_DIGITS && rest.bytes().all(|byte| byte.is_ascii_hexdigit());
    template.atespace == actor.atespace.as_str()
        && template.name.strip_prefix(&prefix(actor.name.as_str())).is_some_and(is_hash)
}

fn prefix(stem: &str) -> String {
    format!("{stem:.length$}-", length = MAX_LABEL_LENGTH - HASH_DIGITS - 1)
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};
    use hibernal_api::admit::{Gates, admit};

    use super::*;

    fn planned(actor: &ActorKey, flags: &str) -> ObjectRef {
        let words = ["run", "app"].into_iter().chain(flags.split(' '));
        let args = RunArgs::from_arg_matches(
            &RunArgs::augment_args(clap::Command::new("run")).get_matches_from(words),
        )
        .unwrap();
        let egress = Egress::new(&args.egress, actor).unwrap();
        let template = template(actor, format!("app@sha256:{}", "0".repeat(64)), Some(80), &args, &egress);
        let name = calls::reference(&template.metadata);
        let request = ate::CreateActorTemplateRequest { actor_template: Some(template) };
        admit(tonic::Request::new(request), &Gates::default()).unwrap();
        name
    }

    #[test]
    fn templates_are_valid_and_named_by_their_content() {
        let actor = format!("demo/{}", "a".repeat(63)).parse().unwrap();
        let name = planned(&actor, "-e A=1 -e B=2");
        assert_eq!(name, planned(&actor, "-e B=0 -e B=2 -e A=1 --memory 1024Mi"));
        assert_ne!(name, planned(&actor, "-e A=1 -e B=3"));
        assert_eq!(
            planned(&actor, "--allow a.test --secret KEY@b.test --allow tcp://c.test:22"),
            planned(
                &actor,
                "--allow tcp://c.test:22 --allow http://A.test --allow a.test:443 --secret KEY@b.test:443"
            )
        );
        assert!(is_ours(&name, &actor) && !is_ours(&actor.to_ref(), &actor));
    }
}
