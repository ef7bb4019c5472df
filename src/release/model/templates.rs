//! A calendar's templates and holiday files, parsed once when their ConfigMap or Secret arrives.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;

use crate::api::names::{Digest, suggestion};
use crate::api::{HolidayFile, ReleaseCalendar, TemplateKind, labels};
use crate::calendar::Holidays;
use crate::runtime::object::{Key, Object};
use crate::runtime::text;
use crate::template::Template;

/// A ConfigMap or Secret that a calendar's `templateRef` or `holidays` names.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct TemplateSource {
    pub kind: TemplateKind,
    pub key: Key,
}

impl TemplateSource {
    pub fn of(calendar: &ReleaseCalendar) -> Option<Self> {
        let reference = calendar.spec.template_ref.as_ref()?;
        let namespace = reference.namespace.as_ref().or(calendar.metadata.namespace.as_ref())?;
        Some(Self { kind: reference.kind, key: Key::new(namespace, &reference.name) })
    }

    pub fn of_holidays(calendar: &ReleaseCalendar, file: &HolidayFile) -> Self {
        Self { kind: TemplateKind::ConfigMap, key: calendar.key().sibling(&file.config_map) }
    }

    /// Every object that the calendar reads: the one with its templates, and those with its holidays.
    pub fn all_of(calendar: &ReleaseCalendar) -> BTreeSet<Self> {
        let holidays = calendar.spec.holiday_files().map(|file| Self::of_holidays(calendar, file));
        holidays.chain(Self::of(calendar)).collect()
    }
}

impl fmt::Display for TemplateSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key)
    }
}

/// The contents of one [`TemplateSource`].
#[derive(Debug)]
pub struct Templates {
    /// Whether calendars of other namespaces may use them.
    pub is_shared: bool,
    /// The object's `resourceVersion`.
    pub version: Option<String>,
    /// Each template with the digest of its text, or why it does not parse.
    by_key: BTreeMap<String, Result<(Template, String), String>>,
    /// Each file as iCalendar, or why it is none.
    holidays: BTreeMap<String, Result<Arc<Holidays>, String>>,
}

impl Templates {
    pub fn from_config_map(config_map: &ConfigMap) -> Self {
        let texts = config_map.data.iter().flatten().map(|(key, text)| (key, Ok(text.clone())));
        Self::new(&config_map.metadata, texts.chain(decoded(config_map.binary_data.as_ref())))
    }

    pub fn from_secret(secret: &Secret) -> Self {
        Self::new(&secret.metadata, decoded(secret.data.as_ref()))
    }

    fn new<'a>(metadata: &ObjectMeta, files: impl Iterator<Item = (&'a String, File<'a>)>) -> Self {
        let parse = |key: &str, file: File| {
            let text = file.map_err(|_| format!("template {key} is not text; save it as UTF-8"))?;
            Ok((Template::parse(key, &text).map_err(|error| error.to_string())?, Digest::of(&[&text])))
        };
        let files = Vec::from_iter(files);
        Self {
            is_shared: labels::is_shared(metadata),
            holidays: files.iter().map(|(key, file)| ((*key).clone(), parse_holidays(file).map(Arc::new))).collect(),
            version: metadata.resource_version.clone(),
            by_key: files.into_iter().map(|(key, file)| (key.clone(), parse(key, file))).collect(),
        }
    }

    /// The holidays in the file under `key`. The error goes after the words "cannot be read:".
    pub fn holidays(&self, key: &str) -> Result<Arc<Holidays>, String> {
        let missing = || Err(format!("the ConfigMap has no such key{}", suggestion(key, self.holidays.keys())));
        self.holidays.get(key).cloned().unwrap_or_else(missing)
    }

    /// The template for a stage or a rollback with its digest, or why it does not parse.
    pub fn get(&self, name: &str) -> Option<&Result<(Template, String), String>> {
        keys_for(name).iter().find_map(|key| self.by_key.get(key))
    }
}

/// The keys under which the template for a stage or a rollback may be stored. The first that exists is used.
pub fn keys_for(name: &str) -> [String; 2] {
    [name.to_owned(), format!("{name}.yaml")]
}

/// A file's text, or its bytes if they are neither UTF-8 nor UTF-16.
type File<'a> = Result<String, &'a [u8]>;

fn decoded(data: Option<&BTreeMap<String, ByteString>>) -> impl Iterator<Item = (&String, File<'_>)> {
    data.into_iter().flatten().map(|(key, bytes)| (key, text::decode(&bytes.0).ok_or(bytes.0.as_slice())))
}

/// Old versions of Outlook save in the code page of Windows. Dates and rules are ASCII in all of those, so only the
/// letters of names are lost.
fn parse_holidays(file: &File) -> Result<Holidays, String> {
    match file {
        Ok(text) => Holidays::parse(text),
        Err(bytes) => Holidays::parse(&String::from_utf8_lossy(bytes)),
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::api::Window;
    use crate::calendar::Timetable;

    fn with_file(bytes: &[u8]) -> Templates {
        let binary_data = Some(BTreeMap::from([("file".to_owned(), ByteString(bytes.to_vec()))]));
        Templates::from_config_map(&ConfigMap { binary_data, ..ConfigMap::default() })
    }

    #[test]
    fn holidays_in_windows_1252_close_the_same_days_as_in_utf_8() {
        let text = "BEGIN:VCALENDAR\r\nBEGIN:VEVENT\r\nUID:1\r\nSUMMARY:Drei Könige, férié\r\n\
                    DTSTART;VALUE=DATE:20270106\r\nEND:VEVENT\r\nEND:VCALENDAR\r\n";
        let first_holiday = |bytes: &[u8]| {
            let window: Window = serde_json::from_str("{}").unwrap();
            let holidays = with_file(bytes).holidays("file").unwrap();
            let timetable = Timetable::for_window(None, &window).unwrap().with_holidays(Ok(vec![holidays]));
            let (period, summary) = timetable.holidays_after(Timestamp::UNIX_EPOCH).next().unwrap();
            (period, summary.to_owned())
        };
        let (period, summary) = first_holiday(text.as_bytes());
        let one_byte_each = Vec::from_iter(text.chars().map(|letter| u8::try_from(letter).unwrap()));
        assert_eq!(first_holiday(&one_byte_each), (period, summary.replace(['ö', 'é'], "\u{fffd}")));
    }

    #[test]
    fn a_template_in_windows_1252_and_holidays_that_are_no_text_are_refused() {
        let template = with_file(b"name: K\xf6ln");
        assert_eq!(template.get("file").unwrap().as_ref().unwrap_err(), "template file is not text; save it as UTF-8");
        assert!(with_file(b"PK\x03\x04\xff\x00").holidays("file").is_err());
    }
}
