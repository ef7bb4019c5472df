//! Finding the release that `--to` means: on the hub if that settles it, and otherwise with the archive too.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::api::ReleaseEvent;
use crate::backup::archive::ArchiveQuery;
use crate::cli::archive;
use crate::cli::bucket_access::BucketArgs;
use crate::cli::cluster_access::ClusterArgs;
use crate::cli::error::Error;
use crate::cli::terminal::print_stderr;
use crate::operations::client::NamespacedClient;
use crate::operations::lookup;
use crate::release::versions::{
    KnownName, Moment, NameHistory, PastTarget, Target, known_versions, looks_like_a_release, release_name, target_at,
    target_by_name, target_by_version,
};

/// How many versions an error offers.
const MAX_CHOICES: usize = 8;

pub struct Found {
    pub target: Target,
    /// Whether the user named this very release.
    pub is_by_name: bool,
    /// The time that the user gave.
    pub moment: Option<Moment>,
}

pub struct Search<'a> {
    hub: &'a NamespacedClient,
    cluster: &'a ClusterArgs,
    bucket: &'a BucketArgs,
    known: &'a KnownName,
    environment: &'a str,
    /// That of `known`, with what the archive has added.
    history: NameHistory,
}

/// What came of trying to read the archive.
enum Archive {
    Read,
    /// The calendar has none.
    Absent,
    Unreadable(Error),
}

impl<'a> Search<'a> {
    pub fn new(
        hub: &'a NamespacedClient,
        (cluster, bucket): (&'a ClusterArgs, &'a BucketArgs),
        known: &'a KnownName,
        environment: &'a str,
    ) -> Self {
        Self { hub, cluster, bucket, known, environment, history: known.history.clone() }
    }

    /// An object name goes before a version, and that before a date.
    pub async fn find(mut self, to: &str) -> Result<Found, Error> {
        if let Some(name) = to.strip_prefix("release/") {
            return self.find_by_name(name).await;
        }
        if self.history.has_release(to) {
            return self.find_by_name(to).await;
        }
        let by_version = |target| Found { target, is_by_name: false, moment: None };
        let on_the_hub = target_by_version(&self.history, self.environment, to);
        if let Some(target) = on_the_hub.clone().filter(|it| it.is_on_the_hub && it.has_completed) {
            return Ok(by_version(target));
        }
        let moment = Moment::parse(to, &TimeZone::system());
        if let Some(time) = moment.as_ref().filter(|_| on_the_hub.is_none())
            && let PastTarget { found: Ok(target), lacks_a_release: false } = self.target_at(time)?
        {
            return Ok(Found { moment, ..by_version(target) });
        }

        let archive = self.read_archive(None).await;
        match (target_by_version(&self.history, self.environment, to), moment) {
            _ if self.history.has_release(to) => self.named(to, &archive).await,
            (Some(target), _) => self.require_an_archive(target, &archive).map(by_version),
            (None, Some(moment)) => self.at(moment, &archive),
            (None, None) if looks_like_a_release(to) => self.named(to, &archive).await,
            (None, None) => Err(self.not_found(to, &archive)),
        }
    }

    async fn find_by_name(mut self, name: &str) -> Result<Found, Error> {
        let is_on_the_hub = target_by_name(&self.history, self.environment, name).is_some_and(|it| it.is_on_the_hub);
        let archive = if is_on_the_hub { Archive::Read } else { self.read_archive(Some(name)).await };
        self.named(name, &archive).await
    }

    async fn named(&self, name: &str, archive: &Archive) -> Result<Found, Error> {
        let found = |target| Found { target, is_by_name: true, moment: None };
        if let Some(target) = target_by_name(&self.history, self.environment, name) {
            return self.require_an_archive(target, archive).map(found);
        }
        if let Some(other) = lookup::get::<ReleaseEvent>(&self.hub.client, &self.hub.namespace, name).await? {
            let (its_name, its_calendar) = (release_name(&other), &other.spec.calendar);
            let (own_name, own_calendar) = (&self.history.name, &self.known.status.calendar);
            return Err(format!(
                "{name} is a release of {its_name} in calendar {its_calendar}, and not of {own_name} in {own_calendar}"
            )
            .into());
        }
        // The hub may see more than the user, as in a folder on its own disk. But only with the record can it check
        // that the release is one of this name's.
        match archive {
            Archive::Read | Archive::Unreadable(_) if self.history.record.is_some() => Ok(found(Target::unseen(name))),
            _ => Err(self.not_found(name, archive)),
        }
    }

    fn at(&self, moment: Moment, archive: &Archive) -> Result<Found, Error> {
        let PastTarget { found, lacks_a_release } = self.target_at(&moment)?;
        let (environment, choices) = (self.environment, version_choices(&self.history, self.environment));
        let unknown = format!("cannot tell what {environment} had at {moment}, since releases from then are deleted");
        match archive {
            _ if !lacks_a_release => {}
            Archive::Read => print_stderr("warning: neither the hub nor the archive has every release from then"),
            _ => return Err(format!("{unknown}: pass --to VERSION{choices}{}", self.why_unsearched(archive)).into()),
        }
        match found {
            Ok(target) => Ok(Found { target, is_by_name: false, moment: Some(moment) }),
            Err(instead) => Err(format!("at {moment}, {environment} {instead}: pass --to VERSION{choices}").into()),
        }
    }

    fn target_at(&self, moment: &Moment) -> Result<PastTarget, Error> {
        let time = moment.0.timestamp();
        if time > Timestamp::now() {
            let example = moment.0.strftime("%Y-%m-%dT09:30");
            return Err(format!("{moment} is still to come: give an earlier date, or a time such as {example}").into());
        }
        let context = (self.known.calendar.as_ref().map(|it| &it.spec), self.known.registered.as_deref());
        Ok(target_at(&self.history, context, self.environment, time))
    }

    /// The record alone is not enough to go back to a release.
    fn require_an_archive(&self, target: Target, archive: &Archive) -> Result<Target, Error> {
        if target.release.is_some() || !matches!(archive, Archive::Absent) {
            return Ok(target);
        }
        Err(format!(
            "release {} is deleted, and its calendar has no history.bucket: release that version anew, with \
             `yardmaster release create -n {} {}`",
            target.name, self.hub.namespace, self.history.name
        )
        .into())
    }

    /// Adds the archived releases of this object name, or all of them, to the history.
    async fn read_archive(&mut self, name: Option<&str>) -> Archive {
        let of_the_calendar = self.known.calendar.as_ref().map(|it| it.spec.history.as_ref()?.bucket.as_deref());
        let of_a_release =
            || self.known.history.releases.first()?.status.as_ref()?.report_to.as_ref()?.bucket.as_deref();
        let bucket = match of_the_calendar {
            Some(None) => return Archive::Absent,
            named => self.bucket.or_named(named.flatten().or_else(of_a_release)),
        };
        let query = ArchiveQuery { namespace: &self.hub.namespace, name, ..ArchiveQuery::default() };
        match archive::read_releases(self.cluster, &bucket, query).await {
            Ok((releases, completeness)) => {
                completeness.unwrap_or_else(|error| print_stderr(&format!("warning: {error}")));
                self.history.add_archived(releases);
                Archive::Read
            }
            Err(error) => Archive::Unreadable(error),
        }
    }

    fn not_found(&self, to: &str, archive: &Archive) -> Error {
        let choices = version_choices(&self.history, self.environment);
        format!("{} has no version or release {to}{choices}{}", self.history.name, self.why_unsearched(archive)).into()
    }

    fn why_unsearched(&self, archive: &Archive) -> String {
        let Archive::Unreadable(error) = archive else { return String::new() };
        format!(
            "\nThe archive was not searched, since you cannot read its bucket. The hub can, so --to RELEASE works with \
             the object name of an archived release. Look for that in a notification, or ask someone who may run \
             `yardmaster release list --archived -n {} {}`.\nThe cause: {error}",
            self.hub.namespace, self.history.name
        )
    }
}

/// Ends a message with the versions that the environment has had.
pub fn version_choices(history: &NameHistory, environment: &str) -> String {
    let versions = known_versions(history, environment);
    let more = if versions.len() > MAX_CHOICES { ", …" } else { "" };
    match Vec::from_iter(versions.into_iter().take(MAX_CHOICES)).join(", ") {
        list if list.is_empty() => list,
        list => format!(" ({environment} has had {list}{more})"),
    }
}
