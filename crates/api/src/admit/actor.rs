//! Rules for an actor.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::common::{self, Scope};
use super::{container, policy};
use crate::ate::{Actor, Alarm, AlarmAction, Selector};
use crate::field::{Checked, Field};

const MOST_LABELS: usize = 64;
const MOST_ENTRIES: usize = 256;
const MOST_BYTES: usize = 256 << 10;
const MOST_ALARMS: usize = 16;
/// The year 3000.
const LATEST_SECOND: i64 = 32_503_680_000;

type Entries = BTreeMap<String, String>;

pub fn body(at: &Field, actor: &mut Actor) -> Checked {
    common::reference(&at.child("actor_template"), &actor.actor_template, Scope::Atespace)?;
    all_but_template(at, actor)
}

pub fn all_but_template(at: &Field, actor: &mut Actor) -> Checked {
    actor.status = None;
    if actor.source_tag.is_some() {
        common::reference(&at.child("source_tag"), &actor.source_tag, Scope::Atespace)?;
    }
    common::worker_selector(at, &actor.worker_selector)?;
    common::ports(&at.child("public_ports"), &actor.public_ports, 0)?;
    own_data(at, &actor.labels, &actor.parameters, &actor.annotations)?;
    alarms(at, &mut actor.alarms)?;
    policy::validate(at, &actor.policy)
}

/// For a clone, which has its source's entries too.
pub fn check_own_data(actor: &Actor) -> Result<(), String> {
    own_data(&Field::root("clones"), &actor.labels, &actor.parameters, &actor.annotations)
        .map_err(|it| it.to_string())
}

pub fn own_data(at: &Field, labels: &Entries, parameters: &Entries, annotations: &Entries) -> Checked {
    common::labels(&at.child("labels"), labels, 0..=MOST_LABELS)?;
    for (at, entries) in [(at.child("parameters"), parameters), (at.child("annotations"), annotations)] {
        at.count(entries.len(), 0..=MOST_ENTRIES)?;
        at.ensure(!entries.contains_key(""), "has an empty key")?;
        let bytes: usize = entries.iter().map(|(key, value)| key.len() + value.len()).sum();
        at.ensure(
            bytes <= MOST_BYTES,
            format_args!("holds {bytes} bytes; use at most {MOST_BYTES}, or a file"),
        )?;
    }
    Ok(())
}

pub fn selector(selector: &Option<Selector>, fewest: usize) -> Checked {
    let labels = selector.clone().unwrap_or_default().match_labels;
    common::labels(&Field::root("selector.match_labels"), &labels, fewest..=MOST_LABELS)
}

/// Also gives each that has a schedule its next time.
pub fn alarms(owner: &Field, alarms: &mut [Alarm]) -> Checked {
    let list = owner.child("alarms");
    list.count(alarms.len(), 0..=MOST_ALARMS)?;
    list.distinct("name", alarms.iter().map(|alarm| &alarm.name))?;
    for (index, alarm) in alarms.iter_mut().enumerate() {
        let at = list.index(index);
        common::label(&at.child("name"), &alarm.name)?;
        if alarm.cron.is_empty() {
            at.child("time_zone").ensure(alarm.time_zone.is_empty(), "needs `cron`")?;
            let time = alarm.time.ok_or_else(|| at.violation("set `time` or `cron`"))?;
            let is_sound =
                (0..LATEST_SECOND).contains(&time.seconds) && (0..1_000_000_000).contains(&time.nanos);
            at.child("time").ensure(is_sound, "is not a time from 1970 to 2999")?;
        } else {
            at.child("cron").at_most(&alarm.cron, 256)?;
            at.child("time_zone").at_most(&alarm.time_zone, 64)?;
            alarm.time = Some(at.parsed(alarm.next_after(SystemTime::now()))?.into());
        }
        let action = alarm.action();
        container::words(&at.child("command"), &alarm.command, 0)?;
        at.child("command")
            .ensure(alarm.command.is_empty() || action <= AlarmAction::Wake, "is only for WAKE")?;
        at.child("fidelity")
            .ensure(alarm.fidelity == 0 || action == AlarmAction::Suspend, "is only for SUSPEND")?;
    }
    Ok(())
}
