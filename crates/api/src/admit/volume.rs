//! Rules for a volume.

use super::common;
use crate::ate::{ActorMetadataDataSource, ActorMetadataField, SystemInfoVolumeSource, Volume};
use crate::field::{Checked, Field};
use crate::names::is_subdomain;

pub fn validate(at: &Field, volume: &Volume) -> Checked {
    common::label(&at.child("name"), &volume.name)?;
    at.exactly_one(&[
        ("durable_dir", volume.durable_dir.is_some()),
        ("external", volume.external.is_some()),
        ("system_info", volume.system_info.is_some()),
        ("image", volume.image.is_some()),
    ])?;
    if let Some(external) = &volume.external {
        let at = at.child("external.template");
        let wanted = at.required(external.template.as_ref())?;
        at.child("capacity_bytes").ensure(wanted.capacity_bytes > 0, "must be above 0")?;
        at.child("storage_class_name")
            .ensure(is_subdomain(&wanted.storage_class_name), "must name a StorageClass, such as standard")?;
    }
    if let Some(image) = &volume.image {
        common::pinned_image(&at.child("image.reference"), &image.reference)?;
    }
    volume.system_info.as_ref().map_or(Ok(()), |source| system_info(&at.child("system_info"), source))
}

fn system_info(at: &Field, volume: &SystemInfoVolumeSource) -> Checked {
    let (mut has_metadata, mut files) = (false, Vec::new());
    at.child("data_sources").each(&volume.data_sources, 0..=8, |at, source| {
        at.exactly_one(&[
            ("actor_metadata", source.actor_metadata.is_some()),
            ("trust_bundle", source.trust_bundle.is_some()),
        ])?;
        if let Some(bundle) = &source.trust_bundle {
            let names = at.child("trust_bundle.names");
            names.each(&bundle.names, 1..=8, |at, name| at.text(name, 253))?;
            names.distinct("", &bundle.names)?;
            return file(&at.child("trust_bundle.path"), &bundle.path, &mut files);
        }
        let at = at.child("actor_metadata");
        at.ensure(!has_metadata, "a volume takes only one; put all the items in the first")?;
        has_metadata = true;
        actor_metadata(&at, at.required(source.actor_metadata.as_ref())?, &mut files)
    })
}

fn actor_metadata<'a>(at: &Field, source: &'a ActorMetadataDataSource, files: &mut Vec<&'a str>) -> Checked {
    at.child("items").each(&source.items, 1..=8, |at, item| {
        at.child("field").ensure(
            item.field() != ActorMetadataField::Unspecified,
            "is required; use ACTOR_METADATA_FIELD_NAME, _ATESPACE or _UID",
        )?;
        file(&at.child("path"), &item.path, files)
    })?;
    at.child("items").distinct("field", source.items.iter().map(|item| item.field))
}

fn file<'a>(at: &Field, path: &'a str, files: &mut Vec<&'a str>) -> Checked {
    at.text(path, 255)?;
    at.ensure(
        common::is_normal_relative(path) && !path.contains('\0'),
        "use a relative path, such as actor-name, with no '.', '..', empty segment or NUL",
    )?;
    at.ensure(path.split('/').count() <= 16, "is too deep; use at most 16 segments")?;
    common::claim_path(at, path, files)
}
