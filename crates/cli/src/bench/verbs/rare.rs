//! The verbs that operators use now and then, against requests that are written as JSON.

use std::fs;

use anyhow::{Context, Result};
use hibernal_api::DESCRIPTORS;
use prost_reflect::DynamicMessage;
use serde_json::json;
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use super::calls::Call::{self, Keep, Line, Rpc};
use super::{Stage, Verb};
use crate::bench::server::ATESPACE;

const ABOUT_BOX: &str = r#"{"actor": $box}"#;
const ABOUT_EGRESS: &str = r#"{"actor": $box, "name": "default"}"#;
const ABOUT_ACCESS: &str = r#"{"atespace": {"name": "bench"}, "name": "default"}"#;
const ABOUT_KEY: &str = r#"{"pool": "KEY_POOL_JWT", "id": "new"}"#;

const ATESPACE_MADE: Call = Line("create atespace new");
const ATESPACE_GONE: Call = Line("delete atespace new");
const TEMPLATE_MADE: Call = Line("create actor-template -f template");
const TEMPLATE_GONE: Call = Line("delete actor-template new -a bench");
const EGRESS_MADE: Call = Line("create egress-policy box -a bench -f egress");
const EGRESS_GONE: Call = Line("delete egress-policy box -a bench");
const ACCESS_MADE: Call = Line("create access-policy -a bench -f access");
const ACCESS_GONE: Call = Line("delete access-policy -a bench");
const KEY_MADE: Call = Line("admin add-jwt-key --key-id new");
const KEY_GONE: Call = Line("admin remove-jwt-key --key-id new");
const SLEEPER_MADE: Call = Line("exec box -a bench -d --tag new -- sleep 60");
const SLEEPER_GONE: Call = Line("kill box new -a bench -s KILL");

#[rustfmt::skip]
pub const VERBS: &[Verb] = &[
    ("get processes box -a bench", Rpc("ListProcesses", ABOUT_BOX), &[], &[]),
    ("attach box new -a bench", Rpc("Attach", r#"{"actor": $box, "process": {"tag": "new"}}"#), &[Line("exec box -a bench --tag new -- echo hello")], &[]),
    ("kill box new -a bench -s CONT", Rpc("Signal", r#"{"actor": $box, "process": {"tag": "new"}, "signal": 18}"#), &[SLEEPER_MADE], &[SLEEPER_GONE, Call::Exec(&["true"])]),
    ("freeze actor box -a bench", Rpc("DemoteActor", r#"{"actor": $box, "tier": "TIER_FROZEN"}"#), &[], &[Call::Resume]),
    ("hold actor box -a bench --for 1s", Rpc("HoldActor", r#"{"actor": $box, "name": "cli", "duration": "1s"}"#), &[], &[]),
    ("evict actor box -a bench --to local", Rpc("DemoteActor", r#"{"actor": $box, "tier": "TIER_LOCAL"}"#), &[Call::Suspend], &[Call::Resume]),
    ("revert actor box -a bench", Rpc("RevertActor", ABOUT_BOX), &[], &[Call::Resume]),
    ("rollback actor new -a bench --generation 1", Rpc("RollBackActor", r#"{"actor": $new, "generation": 1}"#), &[Call::Fork], &[Call::Delete]),
    ("create link box -a bench", Rpc("CreateActorLink", ABOUT_BOX), &[], &[]),
    ("create atespace new", Rpc("CreateAtespace", r#"{"atespace": {"metadata": {"name": "new"}}}"#), &[], &[ATESPACE_GONE]),
    ("get atespaces", Rpc("ListAtespaces", "{}"), &[], &[]),
    ("delete atespace new", Rpc("DeleteAtespace", r#"{"atespace": {"name": "new"}}"#), &[ATESPACE_MADE], &[]),
    ("create actor-template -f template", Rpc("CreateActorTemplate", r#"{"actorTemplate": $template}"#), &[], &[TEMPLATE_GONE]),
    ("delete actor-template new -a bench", Rpc("DeleteActorTemplate", r#"{"actorTemplate": $new}"#), &[TEMPLATE_MADE], &[]),
    ("update tag new -a bench --scope atespace", Rpc("UpdateTag", r#"{"tag": $kept}"#), &[Call::CreateTag, Keep("get tag new -a bench -o json")], &[Call::DeleteTag]),
    ("create egress-policy box -a bench -f egress", Rpc("CreateActorEgressPolicy", r#"{"actor": $box, "egressPolicy": $egress}"#), &[], &[EGRESS_GONE]),
    ("get egress-policy box -a bench", Rpc("GetActorEgressPolicy", ABOUT_EGRESS), &[EGRESS_MADE], &[EGRESS_GONE]),
    ("update egress-policy box -a bench -f kept", Rpc("UpdateActorEgressPolicy", r#"{"actor": $box, "egressPolicy": $kept}"#), &[Keep("create egress-policy box -a bench -f egress -o json")], &[EGRESS_GONE]),
    ("delete egress-policy box -a bench", Rpc("DeleteActorEgressPolicy", ABOUT_EGRESS), &[EGRESS_MADE], &[]),
    ("create access-policy -a bench -f access", Rpc("CreateAtespaceAccessPolicy", r#"{"atespace": {"name": "bench"}, "accessPolicy": $access}"#), &[], &[ACCESS_GONE]),
    ("get access-policy -a bench", Rpc("GetAtespaceAccessPolicy", ABOUT_ACCESS), &[ACCESS_MADE], &[ACCESS_GONE]),
    ("update access-policy -a bench -f kept", Rpc("UpdateAtespaceAccessPolicy", r#"{"atespace": {"name": "bench"}, "accessPolicy": $kept}"#), &[Keep("create access-policy -a bench -f access -o json")], &[ACCESS_GONE]),
    ("delete access-policy -a bench", Rpc("DeleteAtespaceAccessPolicy", ABOUT_ACCESS), &[ACCESS_MADE], &[]),
    ("update secret new -a bench --no-grants", Rpc("UpdateSecret", r#"{"secret": {"metadata": $new}}"#), &[Call::CreateSecret], &[Call::DeleteSecret]),
    ("create token --user ci", Rpc("CreateToken", r#"{"user": "ci"}"#), &[], &[]),
    ("get tokens", Rpc("ListTokens", "{}"), &[], &[]),
    ("get quota -a bench", Rpc("GetQuota", r#"{"atespace": {"name": "bench"}}"#), &[], &[]),
    ("update quota -a bench --actors 99", Rpc("SetQuota", r#"{"atespace": {"name": "bench"}, "quota": {"actors": 99}}"#), &[], &[]),
    ("get workers", Rpc("ListWorkers", "{}"), &[], &[]),
    ("top workers", Rpc("ListWorkers", "{}"), &[], &[]),
    ("get runtimes", Rpc("ListRuntimes", "{}"), &[], &[]),
    ("get signing-keys", Rpc("ListSigningKeys", "{}"), &[], &[]),
    ("get trust-bundle egress-ca", Rpc("ListSigningKeys", r#"{"pool": "KEY_POOL_EGRESS_CA"}"#), &[], &[]),
    ("admin add-jwt-key --key-id new", Rpc("AddSigningKey", ABOUT_KEY), &[], &[KEY_GONE]),
    ("admin remove-jwt-key --key-id new", Rpc("RemoveSigningKey", ABOUT_KEY), &[KEY_MADE], &[]),
    ("rotate key", Rpc("RotateSnapshotKey", "{}"), &[], &[]),
];

impl Stage<'_> {
    /// The files that the verbs and requests name.
    pub fn write_documents(&self, image: &str) -> Result<()> {
        let (named, default) = (|name| json!({"atespace": ATESPACE, "name": name}), "default");
        let template = json!({
            "metadata": named("new"),
            "containers": [{"name": "main", "image": image, "guestOnly": true}],
            "resources": {"limits": {"cpuMillicores": 1000, "memoryBytes": 1 << 30}},
            "snapshotConfig": {"goldenSnapshotConfig": {"mode": "GOLDEN_SNAPSHOT_MODE_DISABLED"}},
        });
        let egress =
            json!({"metadata": named(default), "rules": [{"https": {"hostnames": ["example.com"]}}]});
        let access =
            json!({"metadata": {"name": default}, "bindings": [{"role": "viewer", "members": ["user:ci"]}]});
        for (name, document) in [
            ("box", named("box")),
            ("new", named("new")),
            ("template", template),
            ("egress", egress),
            ("access", access),
        ] {
            fs::write(self.dir.join(name), document.to_string())?;
        }
        Ok(())
    }

    /// `$NAME` in the request stands for that file.
    pub async fn rpc(&self, name: &str, request: &str) -> Result<()> {
        let mut parts = request.split('$');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (file, rest) = part.split_at(part.find([',', '}']).unwrap_or(part.len()));
            text += &(fs::read_to_string(self.dir.join(file))? + rest);
        }
        let mut services = DESCRIPTORS.services().filter(|service| service.package_name().ends_with(".v1"));
        let method = services.find_map(|service| service.methods().find(|method| method.name() == name));
        let method = method.with_context(|| format!("no call is named {name}"))?;
        let request =
            DynamicMessage::deserialize(method.input(), &mut serde_json::Deserializer::from_str(&text))?;
        let path = format!("/{}/{name}", method.parent_service().full_name()).parse()?;

        let mut client = Grpc::new(self.server.api.transport());
        client.ready().await?;
        let replies =
            client.server_streaming(tonic::Request::new(request), path, ProstCodec::<_, ()>::default());
        let mut replies = replies.await?.into_inner();
        while replies.message().await?.is_some() {}
        Ok(())
    }
}
