//! Python actors that each have state of their own, for `stored` and `density`.

use anyhow::{Result, ensure};
use hibernal_api::ate::Tier;
use http::Method;
use serde_json::{Value, json};

use super::http::Route;
use super::server::Server;
use super::workload::Workload;

const NOTE_BYTES: usize = 1024;

/// Each actor, known by its number, serves `requests` and writes a note that no other has.
pub struct Population<'a> {
    pub server: &'a Server,
    pub requests: u32,
}

impl Population<'_> {
    /// Leaves the actor in `tier`. Returns its name.
    pub async fn add(&self, number: u32, tier: Tier) -> Result<String> {
        let name = name(number);
        self.server.create_actor(&name).await?;
        self.exercise(&self.server.route(&name), number, Some(&name), 1).await?;
        self.server.put_away(&name, tier).await?;
        Ok(name)
    }

    /// Makes the requests from the `first`th on, and writes the note.
    pub async fn exercise(
        &self,
        route: &Route<'_>,
        number: u32,
        name: Option<&str>,
        first: u32,
    ) -> Result<()> {
        for count in first..=self.requests {
            Workload::Python.check(&route.get("/").await?, count, name)?;
        }
        route.send(Method::POST, &format!("/notes?text={}", note(number))).await.map(drop)
    }

    /// Wakes a random 1% of the first `actors`, from storage alone, and suspends them again.
    pub async fn check_some(&self, actors: u32) -> Result<()> {
        for number in fastrand::choose_multiple(0..actors, one_percent(actors) as usize) {
            self.server.evict(&name(number), Tier::Remote).await?;
            self.check(number).await?;
            self.server.suspend(&name(number)).await?;
        }
        Ok(())
    }

    /// Once for each actor, as it is a request too.
    pub async fn check(&self, number: u32) -> Result<()> {
        let (name, notes) = (name(number), [note(number)]);
        let route = self.server.route(&name);
        Workload::Python.check(&route.get("/").await?, self.requests + 1, Some(&name))?;
        let kept: Value = serde_json::from_str(&route.get("/notes").await?)?;
        ensure!(kept == json!({"memory": notes, "file": notes}), "actor {name} has wrong notes: {kept}");
        Ok(())
    }
}

pub fn one_percent(actors: u32) -> u32 {
    actors.div_ceil(100)
}

fn name(number: u32) -> String {
    format!("member-{number}")
}

fn note(number: u32) -> String {
    let mut random = fastrand::Rng::with_seed(number.into());
    (0..NOTE_BYTES).map(|_| random.alphanumeric()).collect()
}
