//! Rules for launching actors, for calls about many, and for hearing from them.

use super::common::{self, Scope};
use super::requests::actor_reference;
use super::{actor, container, egress, rules, template};
use crate::ate::{ResourceMetadata, Resources};
use crate::field::{Checked, Field};
use crate::hibernal::{self, FromImage, LaunchActorRequest};

const MOST_LAUNCHED: usize = 10_000;
const DEFAULT_MILLICORES: i64 = 1000;
const DEFAULT_MEMORY_BYTES: i64 = 1 << 30;

rules! {
    LaunchActorRequest => |request, preview| {
        launch(&Field::default(), request, preview)
    }
    hibernal::LaunchActorsRequest => |request, preview| {
        let at = Field::root("actors");
        at.count(request.actors.len(), 1..=MOST_LAUNCHED)?;
        request.actors.iter_mut().enumerate().try_for_each(|(index, each)| launch(&at.index(index), each, preview))
    }
    hibernal::DeleteActorsRequest => |request, _| {
        common::label(&Field::root("atespace"), &request.atespace)?;
        actor::selector(&request.selector, 1)
    }
    hibernal::MoveActorsRequest => |request, _| {
        common::label(&Field::root("atespace"), &request.atespace)?;
        common::reference(&Field::root("actor_template"), &request.actor_template, Scope::Atespace)?;
        actor::selector(&request.selector, 1)
    }
    hibernal::WatchActorsRequest => |request, _| {
        some_actors(&request.atespace, &request.name)?;
        Field::root("after_revision").ensure(request.after_revision >= 0, "is negative")?;
        actor::selector(&request.selector, 0)
    }
    hibernal::StreamEventsRequest => |request, _| {
        Field::root("after_id").ensure(request.after_id >= 0, "is negative")?;
        actor_reference(&request.actor)
    }
    hibernal::ListUsageRequest => |request, _| {
        some_actors(&request.atespace, &request.name)
    }
    hibernal::ListWakesRequest => |request, _| {
        some_actors(&request.atespace, "")
    }
}

fn some_actors(atespace: &str, name: &str) -> Checked {
    common::optional_label(&Field::root("atespace"), atespace)?;
    Field::root("name").ensure(name.is_empty() || !atespace.is_empty(), "needs an atespace")?;
    common::optional_label(&Field::root("name"), name)
}

fn launch(top: &Field, request: &mut LaunchActorRequest, preview: super::Preview<'_>) -> Checked {
    let at = top.child("actor");
    let given = at.required(request.actor.as_mut())?;
    let ResourceMetadata { atespace, name, .. } = at.child("metadata").required(given.metadata.take())?;
    common::label(&at.child("metadata.atespace"), &atespace)?;
    common::optional_label(&at.child("metadata.name"), &name)?;
    given.metadata = Some(ResourceMetadata { atespace, name, ..Default::default() });

    let has_template = given.actor_template.is_some() || given.source_tag.is_some();
    top.ensure(
        has_template != request.image.is_some(),
        "set either `image`, or actor.actor_template or actor.source_tag",
    )?;
    if given.actor_template.is_some() {
        actor::body(&at, given)
    } else {
        actor::all_but_template(&at, given)
    }?;
    preview.pass_on(given);
    if let Some(image) = &mut request.image {
        from_image(&top.child("image"), image)?;
    }
    if let Some(policy) = &mut request.egress_policy {
        egress::admit_rules(&top.child("egress_policy"), &mut policy.rules, 0)?;
    }
    top.child("idempotency_key").at_most(&request.idempotency_key, 256)
}

fn from_image(at: &Field, image: &mut FromImage) -> Checked {
    common::image(&at.child("reference"), &image.reference)?;
    container::words(&at.child("command"), &image.command, 0)?;
    container::variables(&at.child("env"), &image.env)?;
    let (given, or_default) =
        (image.limits.unwrap_or_default(), |it, default| if it == 0 { default } else { it });
    let limits = Resources {
        cpu_millicores: or_default(given.cpu_millicores, DEFAULT_MILLICORES),
        memory_bytes: or_default(given.memory_bytes, DEFAULT_MEMORY_BYTES),
        ..given
    };
    template::limits(&at.child("limits"), *image.limits.insert(limits))
}
