//! When an alarm rings.

use std::time::SystemTime;

use croner::Cron;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::ate::Alarm;

impl Alarm {
    pub fn due(&self) -> Option<SystemTime> {
        self.time?.try_into().ok()
    }

    /// The first time after `now` that its cron schedule names, or why there is none.
    pub fn next_after(&self, now: SystemTime) -> Result<SystemTime, String> {
        let zone = match self.time_zone.as_str() {
            "" => TimeZone::UTC,
            name => TimeZone::get(name)
                .map_err(|_| format!("{name:?} is not a time zone such as Europe/Paris"))?,
        };
        let cron: Cron =
            self.cron.parse().map_err(|error| format!("{:?} is not a schedule: {error}", self.cron))?;
        let second = Timestamp::try_from(now).and_then(|now| Timestamp::from_second(now.as_second()));
        let next = cron
            .find_next_occurrence(&second.map_err(|error| error.to_string())?.to_zoned_datetime(zone), false);
        let next = next.ok().and_then(|next| next.timestamp().try_into().ok());
        next.ok_or_else(|| format!("{:?} names no time to come", self.cron))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_keeps_to_its_zone_across_a_change_of_the_clocks() {
        let next = |cron: &str, time_zone: &str, now: &str| {
            let alarm = Alarm { cron: cron.into(), time_zone: time_zone.into(), ..Default::default() };
            let next = alarm.next_after(now.parse::<Timestamp>().unwrap().try_into().unwrap());
            next.map(|next| Timestamp::try_from(next).unwrap().to_string())
        };
        assert_eq!(
            next("0 9 * * *", "Europe/Paris", "2027-03-27T08:00:00.5Z").unwrap(),
            "2027-03-28T07:00:00Z"
        );
        assert_eq!(next("@hourly", "", "2027-01-01T00:00:00Z").unwrap(), "2027-01-01T01:00:00Z");
        assert_eq!(next("*/2 * * * * *", "", "2027-01-01T00:00:00.9Z").unwrap(), "2027-01-01T00:00:02Z");
        for (cron, zone) in [("0 0 30 2 *", ""), ("often", ""), ("@daily", "Mars/Olympus")] {
            assert!(next(cron, zone, "2027-01-01T00:00:00Z").is_err(), "{cron}");
        }
    }
}
