//! The flags that `audit` and `report` share: the period, where to look, and the format.

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::bucket_access::BucketArgs;
use super::cluster_access::{ClusterArgs, ScopeArgs};
use crate::calendar::Offset;

// Each command has its own `--since`, since their defaults differ.
#[derive(clap::Args)]
pub struct HistoryArgs {
    /// End of the period: a time, a date (to its end), or how long ago
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_time_bound(text, 1))]
    pub until: Option<Timestamp>,

    /// Where to look. `hub` needs no access to a bucket, and `archive` needs no cluster.
    #[arg(long, default_value = "both")]
    pub from: Source,

    /// The output format
    #[arg(short, long, default_value = "table", value_name = "FORMAT")]
    pub output: Format,

    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    pub bucket: BucketArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Source {
    Both,
    Hub,
    Archive,
}

impl Source {
    pub fn includes(self, source: Self) -> bool {
        self == source || self == Self::Both
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// No record of what happened since `time` was written before this. The bucket's clock may be behind the hub's.
pub fn earliest_write(time: Timestamp) -> Option<Timestamp> {
    time.checked_sub(1.hour()).ok()
}

/// Parses a time, a date, or how long ago. A date stands for the midnight `days` after its start, in UTC.
pub fn parse_time_bound(text: &str, days: i64) -> Result<Timestamp, String> {
    let midnight = || Date::strptime("%F", text).ok()?.checked_add(days.days()).ok()?.to_zoned(TimeZone::UTC).ok();
    let ago = || Timestamp::now().checked_sub(Offset::duration(text).ok()?).ok();
    let time = text.parse().ok().or_else(|| Some(midnight()?.timestamp())).or_else(ago);
    time.ok_or_else(|| {
        "write a time such as 2027-05-10T08:00:00Z, a date such as 2027-05-10, or a duration such as 7d".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_covers_its_whole_day_and_a_time_needs_its_zone() {
        let read = |text, days| parse_time_bound(text, days).map(|time| time.to_string());
        assert_eq!(read("2027-05-10", 0).unwrap(), "2027-05-10T00:00:00Z");
        assert_eq!(read("2027-05-10", 1).unwrap(), "2027-05-11T00:00:00Z");
        assert_eq!(read("2027-05-10T10:00:00+02:00", 1).unwrap(), "2027-05-10T08:00:00Z");
        for text in ["2027-05-10T10:00:00", "10/05/2027", "9999-12-31", ""] {
            assert!(read(text, 1).is_err(), "{text}");
        }
    }
}
