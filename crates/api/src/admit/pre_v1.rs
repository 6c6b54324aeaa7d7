//! A request of the older package `ateapi` follows the rules of the v1 one that it stands for.

use tonic::Status;

use super::{Admit, Preview};
use crate::{ate, pre_v1};

impl Admit for pre_v1::CreateActorRequest {
    fn admit(&mut self, preview: Preview<'_>) -> Result<(), Status> {
        let mut request = ate::CreateActorRequest { actor: self.actor.take().map(Into::into) };
        request.admit(preview)?;
        self.actor = request.actor.map(Into::into);
        Ok(())
    }
}

impl Admit for pre_v1::CreateActorEgressPolicyRequest {
    fn admit(&mut self, preview: Preview<'_>) -> Result<(), Status> {
        let egress_policy = self.egress_policy.take().map(Into::into);
        let mut request = ate::CreateActorEgressPolicyRequest { actor: self.actor.clone(), egress_policy };
        request.admit(preview)?;
        self.egress_policy = request.egress_policy.map(Into::into);
        Ok(())
    }
}
