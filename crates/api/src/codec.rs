//! The servers' codec. It refuses a request that holds an unknown field or enum number, since
//! ignoring one would promise the caller something that does not happen.

use std::cell::Cell;
use std::marker::PhantomData;

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{DecodeError, Message, Name, bytes::Buf, bytes::Bytes};
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, Value};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::proto::descriptor;

/// Above those of the largest policies that validation allows.
const MOST_VALUES: usize = 200_000;
/// No message nests this deep.
const DEEPEST: u8 = 16;

tokio::task_local! {
    static DEFERRED: Cell<Deferred>;
}

#[derive(Default)]
enum Deferred {
    Awaited,
    Refusal(Status),
    #[default]
    Taken,
}

/// Within `call`, the refusal of its request is left to [`crate::admit::admit`], so that the caller's
/// rights can be checked first.
pub fn deferring_unknown_fields<F: Future>(call: F) -> impl Future<Output = F::Output> {
    DEFERRED.scope(Cell::new(Deferred::Awaited), call)
}

/// Later messages of a stream are refused at once.
pub(crate) fn deferred_refusal() -> Result<(), Status> {
    match DEFERRED.try_with(Cell::take) {
        Ok(Deferred::Refusal(refusal)) => Err(refusal),
        _ => Ok(()),
    }
}

fn defer(refusal: Status) -> Result<(), Status> {
    match DEFERRED.try_with(Cell::take) {
        Ok(Deferred::Awaited) => DEFERRED.with(|slot| slot.set(Deferred::Refusal(refusal))),
        _ => return Err(refusal),
    }
    Ok(())
}

pub(crate) struct StrictCodec<Reply, Request>(PhantomData<(Reply, Request)>);

impl<Reply, Request> Default for StrictCodec<Reply, Request> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Reply, Request> Codec for StrictCodec<Reply, Request>
where
    Reply: Message + Send + 'static,
    Request: Name + Default + Send + 'static,
{
    type Encode = Reply;
    type Decode = Request;
    type Encoder = ProstEncoder<Reply>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Reply, Request: Name + Default> Decoder for StrictCodec<Reply, Request> {
    type Item = Request;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Request>, Status> {
        decode_strictly(buffer.copy_to_bytes(buffer.remaining())).map(Some)
    }
}

/// Both passes read from `Bytes`, so `bytes` fields are shared with the input, not copied.
fn decode_strictly<M: Name + Default>(wire: Bytes) -> Result<M, Status> {
    let malformed = |error| Status::invalid_argument(format!("malformed {}: {error}", M::NAME));
    if count_values(&descriptor::<M>(), &wire, DEEPEST).map_err(malformed)? > MOST_VALUES {
        return Err(Status::invalid_argument(format!("{}: holds over {MOST_VALUES} values", M::NAME)));
    }
    let message = DynamicMessage::decode(descriptor::<M>(), wire.clone()).map_err(malformed)?;
    if let Some(Unknown { path, what }) = first_unknown(&message) {
        let path = path.strip_prefix('.').unwrap_or(M::NAME);
        let problem = format!("{path}: unknown {what}; leave it out, or upgrade the server");
        defer(Status::invalid_argument(problem))?;
    }
    M::decode(wire).map_err(malformed)
}

/// Without building any, since two bytes on the wire can stand for hundreds in memory.
fn count_values(message: &MessageDescriptor, mut wire: &[u8], depth: u8) -> Result<usize, DecodeError> {
    let mut count = 0;
    while !wire.is_empty() && count <= MOST_VALUES {
        let (number, wire_type) = decode_key(&mut wire)?;
        let mut value = wire;
        skip_field(wire_type, number, &mut wire, DecodeContext::default())?;
        value = &value[..value.len() - wire.len()];
        count += 1 + match (message.get_field(number).map(|field| field.kind()), wire_type) {
            (Some(Kind::Message(inner)), WireType::LengthDelimited) if depth > 0 => {
                decode_varint(&mut value)?;
                count_values(&inner, value, depth - 1)?
            }
            (Some(Kind::String | Kind::Bytes) | None, WireType::LengthDelimited) => 0,
            // Packed numbers, or a group.
            (_, WireType::LengthDelimited | WireType::StartGroup) => value.len(),
            _ => 0,
        };
    }
    Ok(count)
}

struct Unknown {
    path: String,
    what: String,
}

impl Unknown {
    fn here(what: String) -> Self {
        Self { path: String::new(), what }
    }

    fn under(mut self, step: &str) -> Self {
        self.path.insert_str(0, step);
        self
    }
}

fn first_unknown(message: &DynamicMessage) -> Option<Unknown> {
    if let Some(field) = message.unknown_fields().next() {
        return Some(Unknown::here(format!("field number {}", field.number())));
    }
    message.fields().find_map(|(field, value)| {
        Some(first_unknown_in(value, &field.kind())?.under(&format!(".{}", field.name())))
    })
}

fn first_unknown_in(value: &Value, kind: &Kind) -> Option<Unknown> {
    match (value, kind) {
        (Value::Message(message), _) => first_unknown(message),
        (Value::List(items), _) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(first_unknown_in(item, kind)?.under(&format!("[{index}]")))),
        (Value::EnumNumber(number), Kind::Enum(values)) if values.get_value(*number).is_none() => {
            Some(Unknown::here(format!("{} number {number}", values.name())))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ate, hibernal};

    fn nested(field: u8, inner: &[u8]) -> Vec<u8> {
        [&[field << 3 | 2, inner.len() as u8], inner].concat()
    }

    fn refusal(wire: Vec<u8>) -> String {
        let status = decode_strictly::<ate::CreateActorTemplateRequest>(wire.into()).unwrap_err();
        assert_eq!(status.code(), tonic::Code::InvalidArgument);
        status.message().to_owned()
    }

    #[test]
    fn unknown_fields_are_refused_with_their_path() {
        let field_15 = [15 << 3, 1];
        assert!(refusal(field_15.into()).starts_with("CreateActorTemplateRequest: unknown field number 15"));
        let containers = [nested(3, &[]), nested(3, &nested(6, &field_15))].concat();
        assert!(
            refusal(nested(1, &containers))
                .starts_with("actor_template.containers[1].wakeup_probe: unknown field number 15")
        );
    }

    #[test]
    fn unknown_enum_numbers_are_refused() {
        assert!(refusal(nested(1, &nested(5, &[2 << 3, 9]))).starts_with(
            "actor_template.snapshot_config.preferred_fidelity: unknown SnapshotFidelity number 9"
        ));
    }

    #[test]
    fn a_flood_of_empty_values_is_refused_before_it_is_built() {
        let containers = vec![ate::Container::default(); MOST_VALUES];
        let actor_template = Some(ate::ActorTemplate { containers, ..Default::default() });
        assert!(
            refusal(ate::CreateActorTemplateRequest { actor_template }.encode_to_vec())
                .contains("holds over")
        );
    }

    #[test]
    fn truncated_requests_are_refused() {
        assert!(refusal(vec![1 << 3 | 2, 5]).starts_with("malformed"));
    }

    #[test]
    fn import_chunks_are_not_copied() {
        let request = hibernal::ImportImageRequest { chunk: vec![7; 4096].into(), name: "app".into() };
        let wire = Bytes::from(request.encode_to_vec());
        let decoded: hibernal::ImportImageRequest = decode_strictly(wire.clone()).unwrap();
        assert_eq!(decoded, request);
        assert!(wire.as_ptr_range().contains(&decoded.chunk.as_ptr()));
    }
}
