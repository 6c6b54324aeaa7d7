//! Messages as protobuf JSON, and the same as YAML. Both end with a newline.

use prost_reflect::{DynamicMessage, Kind, MessageDescriptor};
use serde_json::Value;

use crate::proto::descriptor;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("cannot read the message back: {0}")]
    Decode(#[from] prost::DecodeError),
    #[error("cannot write the message as JSON: {0}")]
    Json(#[from] serde_json::Error),
    #[error("cannot write the message as YAML: {0}")]
    Yaml(#[from] serde_saphyr::SerializeError),
}

pub fn to_json<M: prost::Name>(message: &M) -> Result<String, WriteError> {
    Ok(serde_json::to_string_pretty(&to_value(message)?)? + "\n")
}

pub fn to_yaml<M: prost::Name>(message: &M) -> Result<String, WriteError> {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    Ok(serde_saphyr::to_string_with_options(&to_value(message)?, options)?)
}

fn to_value<M: prost::Name>(message: &M) -> Result<Value, WriteError> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message)?;
    let mut value = serde_json::to_value(dynamic)?;
    sort_maps(&mut value, &descriptor::<M>());
    Ok(value)
}

/// Map fields come out in hash order, which would differ from one run to the next.
fn sort_maps(value: &mut Value, schema: &MessageDescriptor) {
    if let Value::Array(items) = value {
        return items.iter_mut().for_each(|item| sort_maps(item, schema));
    }
    for field in schema.fields() {
        match (value.get_mut(field.json_name()), field.kind()) {
            (Some(map), _) if field.is_map() => map.sort_all_objects(),
            (Some(child), Kind::Message(schema)) => sort_maps(child, &schema),
            _ => {}
        }
    }
}
