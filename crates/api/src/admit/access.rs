//! The rules for access policies, tokens, links and quotas.

use std::time::Duration;

use super::common::{self, Scope};
use super::requests::actor_reference;
use super::{policy, rules};
use crate::access::{MAX_USER_LENGTH, MEMBER_PREFIX, Role};
use crate::ate::{self, AccessPolicy};
use crate::field::{Checked, Field};
use crate::{hibernal, hosts};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: i64 = 3600;
const LONGEST_LINK: Duration = Duration::from_hours(7 * 24);
const LONGEST_TOKEN: Duration = Duration::from_hours(100 * 366 * 24);

#[derive(Clone, Copy, PartialEq)]
enum Write {
    Create,
    Update,
}

fn member_role(role: hibernal::MemberRole) -> Checked {
    Field::root("role").ensure(role != hibernal::MemberRole::Unspecified, "is required; use NODE or GATEWAY")
}

rules! {
    ate::CreateGlobalAccessPolicyRequest => |request, _| {
        access_policy(&mut request.access_policy, Scope::Global, Write::Create)
    }
    ate::UpdateGlobalAccessPolicyRequest => |request, _| {
        access_policy(&mut request.access_policy, Scope::Global, Write::Update)
    }
    ate::GetGlobalAccessPolicyRequest => |request, _| {
        common::only_name(&Field::root("name"), &request.name)
    }
    ate::CreateAtespaceAccessPolicyRequest => |request, _| {
        atespace_reference(&request.atespace)?;
        access_policy(&mut request.access_policy, Scope::Atespace, Write::Create)
    }
    ate::UpdateAtespaceAccessPolicyRequest => |request, _| {
        atespace_reference(&request.atespace)?;
        access_policy(&mut request.access_policy, Scope::Atespace, Write::Update)
    }
    ate::GetAtespaceAccessPolicyRequest => |request, _| {
        atespace_reference(&request.atespace)?;
        common::only_name(&Field::root("name"), &request.name)
    }
    ate::DeleteAtespaceAccessPolicyRequest => |request, _| {
        atespace_reference(&request.atespace)?;
        common::only_name(&Field::root("name"), &request.name)?;
        common::delete_options(&request.options)
    }

    hibernal::CreateTokenRequest => |request, _| {
        let at = Field::root("user");
        at.at_most(&request.user, MAX_USER_LENGTH)?;
        at.ensure(!request.user.starts_with(MEMBER_PREFIX), "is the id alone; leave out \"user:\"")?;
        at.ensure(!request.user.contains(char::is_control), "holds a control character; remove it")?;
        Field::root("description").at_most(&request.description, 256)?;
        let lifetime = *request.lifetime.get_or_insert(seconds(30 * 24 * HOUR));
        policy::duration(&Field::root("lifetime"), lifetime, SECOND..=LONGEST_TOKEN)
    }
    hibernal::DeleteTokenRequest => |request, _| {
        common::reference(&Field::root("token"), &request.token, Scope::Global)
    }
    hibernal::CreateJoinTokenRequest => |request, _| {
        member_role(request.role())?;
        common::optional_label(&Field::root("name"), &request.name)?;
        let lifetime = *request.lifetime.get_or_insert(seconds(HOUR));
        policy::duration(&Field::root("lifetime"), lifetime, SECOND..=LONGEST_TOKEN)
    }
    hibernal::ListMembersRequest => |request, _| {
        common::list_options(&mut request.options)
    }
    hibernal::DeleteMemberRequest => |request, _| {
        member_role(request.role())?;
        let at = Field::root("name");
        at.ensure(!request.name.is_empty(), "is required")?;
        common::optional_label(&at, &request.name)
    }
    hibernal::CreateActorLinkRequest => |request, _| {
        actor_reference(&request.actor)?;
        if request.port == 0 {
            request.port = hosts::DEFAULT_PORT.into();
        }
        Field::root("port").within(request.port, 1..=65535)?;
        let at = Field::root("path");
        at.at_most(&request.path, 2048)?;
        at.ensure(request.path.is_empty() || hosts::is_own_path(&request.path), "use a path such as /app?a=b")?;
        let lifetime = *request.lifetime.get_or_insert(seconds(HOUR));
        Field::root("lifetime").ensure(lifetime != seconds(0), "must be above 0; a link always expires")?;
        policy::duration(&Field::root("lifetime"), lifetime, SECOND..=LONGEST_LINK)
    }
    hibernal::SetQuotaRequest => |request, _| {
        atespace_reference(&request.atespace)?;
        quota(&Field::root("quota"), request.quota)
    }
}

pub fn quota(at: &Field, quota: Option<ate::Quota>) -> Checked {
    let ate::Quota { actors, memory_bytes, stored_bytes } = quota.unwrap_or_default();
    [("actors", actors), ("memory_bytes", memory_bytes), ("stored_bytes", stored_bytes)]
        .into_iter()
        .try_for_each(|(name, limit)| at.child(name).ensure(limit >= 0, "is negative; use 0 for no limit"))
}

fn seconds(seconds: i64) -> prost_types::Duration {
    prost_types::Duration { seconds, nanos: 0 }
}

fn atespace_reference(atespace: &Option<ate::ObjectRef>) -> Checked {
    common::reference(&Field::root("atespace"), atespace, Scope::Global)
}

/// `scope` is what the policy governs. The policy itself is always a global resource.
fn access_policy(policy: &mut Option<AccessPolicy>, scope: Scope, write: Write) -> Checked {
    let at = Field::root("access_policy");
    let policy = at.required(policy.as_mut())?;
    match write {
        Write::Create => common::new_metadata(&at, &mut policy.metadata, Scope::Global)?,
        Write::Update => common::updated_metadata(&at, &policy.metadata, Scope::Global)?,
    }
    common::only_name(&at.child("metadata.name"), policy.metadata.as_ref().map_or("", |it| &it.name))?;
    at.child("bindings").each(&policy.bindings, 0..=100, |at, binding| {
        let role = at.child("role").parsed(binding.role.parse::<Role>())?;
        let is_fit = role != Role::Editor || matches!(scope, Scope::Atespace);
        at.child("role").ensure(is_fit, "is not a global role; use owner or viewer")?;
        at.child("members").each(&binding.members, 1..=1500, |at, member| {
            at.at_most(member, MEMBER_PREFIX.len() + MAX_USER_LENGTH)?;
            at.ensure(
                member.strip_prefix(MEMBER_PREFIX).is_some_and(|id| !id.is_empty()),
                "write it as user:ID",
            )
        })?;
        at.child("members").distinct("", &binding.members)
    })
}
