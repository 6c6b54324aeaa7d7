//! The container that a Workspace call is about.

use anyhow::{Result, bail};
use hibernal_api::ate::ObjectRef;
use hibernal_api::names::{ActorKey, Label};

#[derive(clap::Args)]
pub struct ContainerArgs {
    /// The atespace that the actor is in
    #[arg(short, long)]
    atespace: Label,
    /// Which of its containers [default: the first]
    #[arg(short, long)]
    container: Option<Label>,
}

impl ContainerArgs {
    pub fn of(&self, name: &Label) -> Container {
        let actor = ActorKey { atespace: self.atespace.clone(), name: name.clone() };
        Container { actor, name: self.container.as_ref().map(Label::to_string).unwrap_or_default() }
    }

    /// Reads `[actor] NAME WORD...`, and returns the words after the name.
    pub fn split<'a>(&self, words: &'a [String], usage: &str) -> Result<(Container, &'a [String])> {
        let words = match words {
            [noun, rest @ ..] if rest.len() > 1 && super::grammar::is_actor_noun(noun) => rest,
            _ => words,
        };
        match words {
            [name, rest @ ..] if !rest.is_empty() => Ok((self.of(&name.parse()?), rest)),
            _ => bail!("write it as `{usage}`"),
        }
    }
}

#[derive(Clone)]
pub struct Container {
    pub actor: ActorKey,
    /// Empty for the first.
    pub name: String,
}

impl Container {
    /// The first two fields of every request.
    pub fn fields(&self) -> (Option<ObjectRef>, String) {
        (Some(self.actor.to_ref()), self.name.clone())
    }

    /// As [`ContainerArgs`] reads them.
    pub fn flags(&self) -> String {
        let container = if self.name.is_empty() { String::new() } else { format!(" -c {}", self.name) };
        format!("-a {}{container}", self.actor.atespace)
    }
}
