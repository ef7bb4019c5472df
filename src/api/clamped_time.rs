//! A time that a user wrote, clamped to the range that the hub can compute with.

use std::borrow::Cow;

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// The format `date-time` alone also admits what no `Timestamp` parses, such as ten decimals or the offset `+02:60`.
const PATTERN: &str = "^[-0-9]{10}[Tt][:0-9]{8}([.][0-9]{1,9})?([Zz]|[-+]([01][0-9]|2[0-3]):[0-5][0-9])$";

/// Any time that the API server accepts. Users write the year 9999 for "never", which is beyond the range of a
/// `Timestamp`. Parsing must not fail on that, since a freeze that could not be read would stop nothing.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(try_from = "String")]
pub struct ClampedTime(pub Timestamp);

impl ClampedTime {
    /// The start of the year 9000. Later times count as this, which leaves room for any offset.
    pub const NEVER: Timestamp = Timestamp::constant(221_845_392_000, 0);
}

impl TryFrom<String> for ClampedTime {
    type Error = jiff::Error;

    fn try_from(text: String) -> Result<Self, jiff::Error> {
        let time = if text.starts_with("9999-") { Self::NEVER } else { text.parse()? };
        Ok(Self(time.clamp(Timestamp::UNIX_EPOCH, Self::NEVER)))
    }
}

impl JsonSchema for ClampedTime {
    fn schema_name() -> Cow<'static, str> {
        "ClampedTime".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time", "maxLength": 40, "pattern": PATTERN})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_outside_the_supported_range_are_clamped() {
        let cases = [
            ("2027-05-10T10:00:00+02:00", "2027-05-10T08:00:00Z"),
            ("9999-12-31T23:59:59Z", "9000-01-01T00:00:00Z"),
            ("0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z"),
        ];
        for (written, read) in cases {
            assert_eq!(ClampedTime::try_from(written.to_owned()).unwrap().0.to_string(), read);
        }
    }

    #[test]
    fn the_schema_admits_only_times_that_can_be_read() {
        let pattern = regex::Regex::new(PATTERN).unwrap();
        for end in ["Z", "z", ".123456789Z", "+23:59", ".5-08:00"] {
            let text = format!("2027-05-10T10:00:00{end}");
            assert!(pattern.is_match(&text) && ClampedTime::try_from(text).is_ok(), "{end}");
        }
        for end in [".1234567891Z", "+02:60", "+30:00", ":00Z", "Zt"] {
            assert!(!pattern.is_match(&format!("2027-05-10T10:00:00{end}")), "{end}");
        }
    }
}
