//! The flags that set an actor's labels, parameters and alarms.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use hibernal_api::ate::{Actor, Alarm};
use hibernal_api::manifest::parse_duration;
use prost_types::Timestamp;

use super::tables;

#[derive(Args)]
#[command(next_help_heading = "Labels, parameters and alarms")]
#[command(group = ArgGroup::new("alarm").multiple(true))]
pub struct DetailArgs {
    /// A label to select it by; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// A value for the workload to read; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    parameter: Vec<(String, String)>,
    /// Wake it once: at a time such as 2030-01-02T09:00:00Z, or after a duration such as 2h
    #[arg(long, group = "alarm", value_name = "TIME", value_parser = moment)]
    wake_at: Option<Timestamp>,
    /// Wake it on a schedule, as in '0 9 * * MON-FRI' or @hourly
    #[arg(long, group = "alarm", value_name = "SCHEDULE")]
    cron: Option<String>,
    /// For --cron, as in Europe/Paris [default: UTC]
    #[arg(long, requires = "cron", value_name = "ZONE")]
    time_zone: Option<String>,
    /// A script for /bin/sh to run at each of these wakes
    #[arg(long, requires = "alarm", value_name = "SCRIPT")]
    alarm_command: Option<String>,
}

#[derive(Args)]
pub struct RemovalArgs {
    /// Take a label away
    #[arg(long, value_name = "KEY")]
    remove_label: Vec<String>,
    /// Take a parameter away
    #[arg(long, value_name = "KEY")]
    remove_parameter: Vec<String>,
    /// Take an alarm away; those that flags set are named wake-at and cron
    #[arg(long, value_name = "NAME")]
    remove_alarm: Vec<String>,
}

impl DetailArgs {
    pub const FLAGS: [&str; 4] = ["label", "parameter", "wake_at", "cron"];

    /// What the flags do not name stays.
    pub fn apply(&self, actor: &mut Actor) {
        actor.labels.extend(self.label.iter().cloned());
        actor.parameters.extend(self.parameter.iter().cloned());
        let once = self.wake_at.map(|time| Alarm { time: Some(time), ..self.alarm("wake-at") });
        let time_zone = self.time_zone.clone().unwrap_or_default();
        let repeated = self.cron.clone().map(|cron| Alarm { cron, time_zone, ..self.alarm("cron") });
        for alarm in once.into_iter().chain(repeated) {
            actor.alarms.retain(|old| old.name != alarm.name);
            actor.alarms.push(alarm);
        }
    }

    fn alarm(&self, name: &str) -> Alarm {
        let words = self.alarm_command.iter().flat_map(|script| ["/bin/sh", "-c", script]);
        Alarm { name: name.into(), command: words.map(String::from).collect(), ..Default::default() }
    }
}

impl RemovalArgs {
    pub const FLAGS: [&str; 3] = ["remove_label", "remove_parameter", "remove_alarm"];

    pub fn apply(&self, actor: &mut Actor) {
        actor.labels.retain(|key, _| !self.remove_label.contains(key));
        actor.parameters.retain(|key, _| !self.remove_parameter.contains(key));
        actor.alarms.retain(|alarm| !self.remove_alarm.contains(&alarm.name));
    }
}

/// Lines for under an actor's table. Parameters may be long or private, so they are left to `-o yaml`.
pub fn notes(actor: &Actor) -> impl Iterator<Item = String> {
    let labels: Vec<_> = actor.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let alarms = actor
        .alarms
        .iter()
        .map(|alarm| format!("alarm {} next rings at {}", alarm.name, tables::until(alarm.time)));
    (!labels.is_empty()).then(|| format!("labels: {}", labels.join(","))).into_iter().chain(alarms)
}

fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).context("write KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

fn moment(text: &str) -> Result<Timestamp> {
    if let Ok(delay) = parse_duration(text) {
        let time = SystemTime::now().checked_add(Duration::try_from(delay)?);
        return Ok(time.context("that is too far off")?.into());
    }
    let time =
        text.parse().ok().context("write a time such as 2030-01-02T09:00:00Z, or a duration such as 2h")?;
    // The parser would take it for UTC, which may not be what was meant.
    let has_zone = text.split_once(':').is_some_and(|(_, rest)| rest.contains(['Z', 'z', '+', '-']));
    ensure!(has_zone, "end the time with Z for UTC, or with an offset such as +01:00");
    Ok(time)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_zone() {
        assert_eq!(moment("2030-01-02T10:00:00+01:00").unwrap(), moment("2030-01-02T09:00:00Z").unwrap());
        for text in ["2030-01-02T09:00:00", "2030-01-02", "5", "tomorrow"] {
            assert!(moment(text).is_err(), "{text}");
        }
    }
}
