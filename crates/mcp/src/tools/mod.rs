//! The tools. Each is the type of its arguments, whose doc comments are what a model reads.

mod actors;
mod commands;
mod files;
mod lists;

use std::sync::{Arc, LazyLock};

use futures::future::BoxFuture;
use hibernal_api::client::Result;
use rmcp::model::{self, CallToolResult, ContentBlock, JsonObject, ToolAnnotations};
use rmcp::schemars::generate::SchemaSettings;
use rmcp::schemars::transform::RecursiveTransform;
use rmcp::schemars::{JsonSchema, Schema};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use crate::caller::Caller;

pub static ALL: LazyLock<[Entry; 12]> = LazyLock::new(|| {
    [
        Entry::of::<actors::Create>("create_actor", "Create an actor", Effect::Adds),
        Entry::of::<lists::Actors>("list_actors", "List actors", Effect::Reads),
        Entry::of::<lists::Templates>("list_templates", "List templates and tags", Effect::Reads),
        Entry::of::<commands::Run>("run_command", "Run a command", Effect::Anything),
        Entry::of::<commands::ReadOutput>("read_output", "Read a command's output", Effect::Reads),
        Entry::of::<commands::Stop>("stop_command", "Stop a command", Effect::Destroys),
        Entry::of::<files::Read>("read_file", "Read a file", Effect::Reads),
        Entry::of::<files::Write>("write_file", "Write a file", Effect::Destroys),
        Entry::of::<files::List>("list_files", "List files", Effect::Reads),
        Entry::of::<actors::Fork>("fork_actor", "Fork an actor", Effect::Adds),
        Entry::of::<actors::Suspend>("suspend_actor", "Suspend an actor", Effect::Settles),
        Entry::of::<actors::Delete>("delete_actor", "Delete an actor", Effect::Destroys),
    ]
});

trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    type Output: Serialize + JsonSchema;

    fn call(
        self,
        caller: &Caller,
        cancelled: &CancellationToken,
    ) -> impl Future<Output = Result<Self::Output>> + Send;

    /// What a model reads, if JSON is not the best form for it.
    fn content(_: &Self::Output) -> Option<Vec<ContentBlock>> {
        None
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Reads,
    /// It loses nothing, and a second call changes nothing more.
    Settles,
    Adds,
    Destroys,
    Anything,
}

pub struct Entry {
    pub description: model::Tool,
    run: fn(Value, Caller, CancellationToken) -> BoxFuture<'static, Result<CallToolResult>>,
}

pub fn find(name: &str) -> Option<&'static Entry> {
    ALL.iter().find(|entry| entry.description.name == name)
}

impl Entry {
    fn of<T: Tool>(name: &'static str, title: &str, effect: Effect) -> Self {
        let annotations = ToolAnnotations::new()
            .read_only(effect == Effect::Reads)
            .destructive(matches!(effect, Effect::Destroys | Effect::Anything))
            .idempotent(!matches!(effect, Effect::Adds | Effect::Anything))
            .open_world(effect == Effect::Anything);
        let (purpose, input) = schema::<T>(SchemaSettings::draft2020_12());
        let (_, output) = schema::<T::Output>(SchemaSettings::draft2020_12().for_serialize());
        let description = model::Tool::new(name, purpose, input)
            .with_title(title)
            .with_raw_output_schema(output)
            .with_annotations(annotations);
        Self {
            description,
            run: |arguments, caller, cancelled| Box::pin(run::<T>(arguments, caller, cancelled)),
        }
    }

    /// A failure is a result too, so that the model sees it.
    pub async fn call(
        &self,
        mut arguments: JsonObject,
        caller: Caller,
        cancelled: CancellationToken,
    ) -> CallToolResult {
        // Some models send every optional argument, as null.
        arguments.retain(|_, value| !value.is_null());
        let result = (self.run)(arguments.into(), caller, cancelled).await;
        result.unwrap_or_else(|status| CallToolResult::error(vec![ContentBlock::text(explain(&status))]))
    }
}

async fn run<T: Tool>(
    arguments: Value,
    caller: Caller,
    cancelled: CancellationToken,
) -> Result<CallToolResult> {
    let tool: T = serde_json::from_value(arguments)
        .map_err(|error| Status::invalid_argument(format!("the arguments do not fit the schema: {error}")))?;
    let output = tool.call(&caller, &cancelled).await?;
    let structured = serde_json::to_value(&output).map_err(|error| Status::internal(error.to_string()))?;
    let content = T::content(&output).unwrap_or_else(|| vec![ContentBlock::text(structured.to_string())]);
    let mut result = CallToolResult::success(content);
    result.structured_content = Some(structured);
    Ok(result)
}

/// The API's own message, and what a model can do about it with these tools.
fn explain(status: &Status) -> String {
    let message = status.message();
    let advice = match status.code() {
        Code::NotFound if message.starts_with("actor ") => "list_actors shows the actors that exist.",
        Code::FailedPrecondition if message.contains("has crashed") => {
            "Create another, or ask the user to take it back to its last snapshot with `hibernal revert`."
        }
        Code::AlreadyExists => "Pick another name, or use the one that exists.",
        Code::PermissionDenied if message.contains("access policy") => {
            "Trying again will not help: tell the user, or use an atespace in which you have this role."
        }
        Code::Unauthenticated => {
            "Ask the user to run `hibernal login`, or to give this server a valid token."
        }
        Code::ResourceExhausted => "Suspend or delete actors that you made, or free space in this one.",
        Code::Aborted => "The actor is busy with another operation; try again.",
        Code::Unavailable | Code::Unknown => "Try again in a moment. If it lasts, tell the user.",
        _ => return message.into(),
    };
    format!("{message}\n{advice}")
}

/// A type's doc comment, and its schema in the plain form that every client and model takes.
fn schema<T: JsonSchema>(mut settings: SchemaSettings) -> (String, Arc<JsonObject>) {
    (settings.inline_subschemas, settings.meta_schema) = (true, None);
    let generator = settings.with_transform(RecursiveTransform(simplify)).into_generator();
    let mut schema = std::mem::take(generator.into_root_schema_for::<T>().ensure_object());
    schema.remove("title");
    let purpose = schema.remove("description").and_then(|text| Some(text.as_str()?.to_owned()));
    (purpose.unwrap_or_default(), Arc::new(schema))
}

/// What is optional is left out, never null. Formats such as `uint32` are not standard.
fn simplify(schema: &mut Schema) {
    schema.remove("format");
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(kind) = schema.get_mut("type").filter(|kind| kind.is_array()) {
        *kind = kind[0].take();
    }
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = text.replace('\n', " ");
    }
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Status::invalid_argument(message))
}
