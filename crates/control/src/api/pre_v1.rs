//! `ateapi.Control`: the older package's calls, answered by the same operations as v1's.

use hibernal_api::ate::{self, DurabilityMode};
use hibernal_api::pre_v1::*;
use hibernal_store::ActorRecord;

use super::given;
use crate::errors::{Result, wrong_state};
use crate::locks::Taker;

serve! {
    control_server::Control, |control, request, _caller|

    create_atespace(ate::CreateAtespaceRequest) -> ate::Atespace {
        let metadata = control.create_atespace(given(request.atespace)).await?.metadata;
        Ok(ate::Atespace { metadata, ..Default::default() })
    }
    get_actor(ate::GetActorRequest) -> Actor {
        Ok(control.addressed::<ActorRecord>(&given(request.actor)).await?.actor.into())
    }
    create_actor(CreateActorRequest) -> Actor {
        Ok(control.create_actor(given(request.actor).into()).await?.actor.into())
    }
    create_actor_egress_policy(CreateActorEgressPolicyRequest) -> EgressPolicy {
        let created = control.create_egress_policy(given(request.actor), given(request.egress_policy).into());
        Ok(created.await?.into())
    }
    resume_actor(ate::ResumeActorRequest) -> ResumeActorResponse {
        let (_lock, record, resumed) = control.lock_awake(&given(request.actor), Taker::Call).await?;
        Ok(ResumeActorResponse { actor: Some(record.actor.into()), resumed })
    }
    suspend_actor(SuspendActorRequest) -> SuspendActorResponse {
        let options = ate::SuspendOptions { mode: DurabilityMode::Synchronous.into(), ..Default::default() };
        let record = control.suspend(&given(request.actor), Taker::Call, options).await?;
        Ok(SuspendActorResponse { actor: Some(record.actor.into()) })
    }
    delete_actor(DeleteActorRequest) -> Actor {
        use ate::ActorState::{Crashed, Deleting, Suspended};
        let guard = |actor: &ActorRecord| match actor.state() {
            Suspended | Crashed | Deleting => Ok(()),
            _ if request.any_state => Ok(()),
            _ => Err(wrong_state(actor, "suspend it first, or set any_state")),
        };
        Ok(control.delete_actor(&given(request.actor.clone()), guard).await?.actor.into())
    }
}
