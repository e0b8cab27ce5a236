//! Parses log timestamps. The time zone is never guessed.

use crate::model::request::UtcTime;
use chrono::{FixedOffset, NaiveDateTime, Offset};
use chrono_tz::{TZ_VARIANTS, Tz};
use std::{fmt, str::FromStr};

#[derive(Clone, Debug)]
pub struct LogTimeZone {
    name: String,
    rules: ZoneRules,
}

#[derive(Clone, Debug)]
enum ZoneRules {
    Fixed(FixedOffset),
    Named(Tz),
}

#[derive(Debug, thiserror::Error)]
#[error("a zone is UTC, an offset such as +02:00, or a name such as Europe/Berlin")]
pub struct InvalidTimeZoneError;

impl FromStr for LogTimeZone {
    type Err = InvalidTimeZoneError;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let find_named_zone =
            || TZ_VARIANTS.iter().copied().find(|time_zone| time_zone.name().eq_ignore_ascii_case(name));
        let rules = name.parse().ok().map(ZoneRules::Fixed).or_else(|| find_named_zone().map(ZoneRules::Named));
        Ok(Self { name: name.into(), rules: rules.ok_or(InvalidTimeZoneError)? })
    }
}

impl fmt::Display for LogTimeZone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl LogTimeZone {
    /// Prefers the zone `name`, which has daylight saving rules, if its offset at `now` equals `offset`.
    pub fn from_host_output(offset: &str, name: &str, now: UtcTime) -> Option<Self> {
        let host_offset: FixedOffset = offset.parse().ok()?;
        let has_same_offset = |time_zone: &Self| matches!(time_zone.rules, ZoneRules::Named(rules) if now.with_timezone(&rules).offset().fix() == host_offset);
        name.parse().ok().filter(has_same_offset).or_else(|| offset.parse().ok())
    }

    /// `None` if a daylight saving transition repeats or skips `local_time`.
    fn convert_to_utc(&self, local_time: NaiveDateTime) -> Option<UtcTime> {
        Some(match self.rules {
            ZoneRules::Fixed(offset) => local_time.and_local_timezone(offset).single()?.to_utc(),
            ZoneRules::Named(time_zone) => local_time.and_local_timezone(time_zone).single()?.to_utc(),
        })
    }
}

pub const TIMESTAMP_PATTERN: &str = r"(\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?) ?(Z|[+-]\d\d:?\d\d|)";

/// Parses the two capture groups of `TIMESTAMP_PATTERN`. `time_zone` applies if `offset` is empty.
pub fn parse_timestamp([local_time, offset]: [&str; 2], time_zone: Option<&LogTimeZone>) -> Option<UtcTime> {
    let local_time: NaiveDateTime = local_time.replace('/', "-").replace(' ', "T").replace(',', ".").parse().ok()?;
    match offset {
        "" => time_zone?.convert_to_utc(local_time),
        "Z" => Some(local_time.and_utc()),
        _ => Some(local_time.and_local_timezone(offset.parse::<FixedOffset>().ok()?).single()?.to_utc()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn converts_only_unambiguous_local_times() {
        for (time_zone, local_time, expected) in [
            ("utc", "2026-07-01 14:00:00", Some("14:00:00")),
            ("+0530", "2026-07-01 14:00:00", Some("08:30:00")),
            ("-02:00", "2026-07-01 14:00:00", Some("16:00:00")),
            ("europe/berlin", "2026-07-01 14:00:00", Some("12:00:00")),
            ("Europe/Berlin", "2026-03-29 02:30:00", None),
            ("Europe/Berlin", "2026-10-25 02:30:00", None),
        ] {
            let timestamp = parse_timestamp([local_time, ""], Some(&time_zone.parse().unwrap()));
            assert_eq!(
                timestamp.map(|timestamp| timestamp.time().to_string()).as_deref(),
                expected,
                "{time_zone} {local_time}"
            );
        }
    }

    #[test]
    fn uses_host_zone_name_only_if_its_offset_matches() {
        let now = "2026-07-01T12:00:00Z".parse().unwrap();
        for (offset, expected) in [("+0200", "Europe/Berlin"), ("+0100", "+0100")] {
            assert_eq!(LogTimeZone::from_host_output(offset, "Europe/Berlin", now).unwrap().to_string(), expected);
        }
    }
}
