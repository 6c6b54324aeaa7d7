//! The API's calls, in protobuf's JSON form.

use bytes::{Buf, BufMut, Bytes};
use hibernal_api::DESCRIPTORS;
use hibernal_api::client::{Channel, Result, optional, patiently};
use prost::Message;
use prost_reflect::{DynamicMessage, MethodDescriptor, Value as Field};
use serde::Deserialize;
use serde_json::Value;
use tonic::client::Grpc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Request, Status, Streaming};

use crate::wire::{self, Response, aside, malformed};

const SERVICES: [&str; 2] = ["substrate.ateapi.v1.Control", "hibernal.v1.Hibernal"];
/// What the pages use, and no more: a session must not be able to make a token that outlasts it.
const SERVED: [&str; 22] = [
    "CheckpointActor",
    "CreateActorLink",
    "DeleteActor",
    "DemoteActor",
    "ForkActor",
    "GetActor",
    "GetActorTemplate",
    "GetQuota",
    "LaunchActor",
    "ListActorTemplates",
    "ListActors",
    "ListAtespaces",
    "ListUsage",
    "ListWakes",
    "ListWorkers",
    "ResumeActor",
    "RevertActor",
    "RollBackActor",
    "SignIn",
    "StreamLogs",
    "SuspendActor",
    "WatchActors",
];
const MOST_AT_ONCE: usize = 200;
const MOST_BYTES_AT_ONCE: usize = 4 << 20;

/// What a page sends.
#[derive(Deserialize)]
pub struct Asked<R> {
    pub request: R,
    /// The fields of a reply to keep, as dotted JSON names. None keeps all.
    #[serde(default)]
    pub fields: Vec<String>,
}

#[derive(Clone)]
pub struct Method(MethodDescriptor);

impl Method {
    pub fn named(name: &str, is_stream: bool) -> Result<Self> {
        let mut services = SERVICES.iter().filter_map(|service| DESCRIPTORS.get_service_by_name(service));
        let method = services.find_map(|service| service.methods().find(|method| method.name() == name));
        let served =
            method.filter(|method| SERVED.contains(&name) && method.is_server_streaming() == is_stream);
        served.map(Self).ok_or_else(|| Status::not_found(format!("the console does not serve {name} here")))
    }

    pub async fn call(self, channel: &Channel, asked: Asked<Value>) -> Result<Response> {
        let reply = patiently(async || self.unary(channel, &asked.request).await).await?.into_inner();
        aside(move || wire::encode(&self.decode(reply, &asked.fields)?)).await?.map(wire::encoded)
    }

    /// One call for each request. What is not found is null.
    pub async fn call_each(self, channel: &Channel, asked: Asked<Vec<Value>>) -> Result<Response> {
        if asked.request.len() > MOST_AT_ONCE {
            return Err(malformed(format_args!("it holds over {MOST_AT_ONCE} calls")));
        }
        let (mut replies, mut bytes) = (Vec::new(), 0);
        for request in &asked.request {
            let reply = optional(self.unary(channel, request).await)?;
            let reply = reply.map(|reply| self.decode(reply, &asked.fields)).transpose()?;
            bytes += reply.as_ref().map_or(0, Message::encoded_len);
            if bytes > MOST_BYTES_AT_ONCE {
                return Err(Status::resource_exhausted("the replies are too large; ask for fewer fields"));
            }
            replies.push(reply);
        }
        aside(move || wire::encode(&replies)).await?.map(wire::encoded)
    }

    pub async fn stream(&self, channel: &Channel, request: &Value) -> Result<Streaming<Bytes>> {
        let (mut client, request, path) = self.prepare(channel, request).await?;
        Ok(client.server_streaming(request, path, Verbatim).await?.into_inner())
    }

    pub fn decode(&self, reply: Bytes, fields: &[String]) -> Result<DynamicMessage> {
        let reply = DynamicMessage::decode(self.0.output(), reply);
        let mut reply = reply.map_err(|error| Status::internal(format!("cannot read the reply: {error}")))?;
        if !fields.is_empty() {
            keep(&mut reply, &Vec::from_iter(fields.iter().map(String::as_str)));
        }
        Ok(reply)
    }

    async fn unary(&self, channel: &Channel, request: &Value) -> Result<tonic::Response<Bytes>> {
        let (mut client, request, path) = self.prepare(channel, request).await?;
        client.unary(request, path, Verbatim).await
    }

    async fn prepare(
        &self,
        channel: &Channel,
        request: &Value,
    ) -> Result<(Grpc<Channel>, Request<Bytes>, http::uri::PathAndQuery)> {
        let request = DynamicMessage::deserialize(self.0.input(), request).map_err(malformed)?;
        let path = format!("/{}/{}", self.0.parent_service().full_name(), self.0.name());
        let mut client = Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX);
        client.ready().await.map_err(Status::from_error)?;
        Ok((client, Request::new(request.encode_to_vec().into()), path.parse().map_err(malformed)?))
    }
}

fn keep(message: &mut DynamicMessage, paths: &[&str]) {
    let mut unwanted = Vec::new();
    for (field, value) in message.fields_mut() {
        let name = field.json_name();
        if paths.contains(&name) {
            continue;
        }
        let inner =
            Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix(name)?.strip_prefix('.')));
        match value {
            _ if inner.is_empty() => unwanted.push(field),
            Field::Message(message) => keep(message, &inner),
            Field::List(items) => {
                items.iter_mut().filter_map(Field::as_message_mut).for_each(|it| keep(it, &inner))
            }
            _ => {}
        }
    }
    unwanted.iter().for_each(|field| message.clear_field(field));
}

/// Leaves messages encoded, so that they can be read on another thread.
struct Verbatim;

impl Codec for Verbatim {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<()> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
