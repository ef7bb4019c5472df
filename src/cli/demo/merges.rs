//! What the demo's teams and approvers do: they merge, approve one candidate for production, and leave others waiting.

use std::sync::Arc;

use kube::ResourceExt;

use super::fleet::{APPROVERS, DemoFleet};
use super::progress::ReleaseFeed;
use crate::api::{Param, Reason, ReleaseAction, ReleaseActionSpec, ReleaseEvent, ReleaseEventSpec, StageState, Verb};
use crate::cli::error::Error;
use crate::cli::terminal::print;
use crate::runtime::client::Client;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Watcher;

const CALENDAR: &str = "platform/golden";

/// A merge to one team's service, which starts a release.
struct Merge {
    namespace: &'static str,
    service: &'static str,
    version: &'static str,
    has_migration: bool,
}

const PASSED_OVER: Merge = Merge::of_checkout("1.4.0");
const APPROVED: Merge = Merge::of_checkout("1.4.1");
const LATEST: Merge = Merge::of_checkout("1.4.2");
const OTHER_TEAM: Merge = Merge { namespace: "payments", service: "payments", version: "2.0.0", has_migration: true };

/// The namespace of the release that is left for the user to approve.
pub const CANDIDATE_NAMESPACE: &str = OTHER_TEAM.namespace;

impl Merge {
    const fn of_checkout(version: &'static str) -> Self {
        Self { namespace: "shop", service: "checkout", version, has_migration: false }
    }

    fn key(&self) -> Key {
        Key::new(self.namespace, &format!("{}-{}", self.service, self.version))
    }
}

pub struct Merges<'a> {
    fleet: &'a DemoFleet,
    /// The administrator, who also plays the teams' CI.
    user: &'a Client,
    feed: ReleaseFeed,
}

impl<'a> Merges<'a> {
    pub fn new(fleet: &'a DemoFleet, user: &'a Watcher) -> Self {
        Self { fleet, user: &user.client, feed: ReleaseFeed::new(user) }
    }

    /// Returns the last release that went to production.
    pub async fn run(&mut self, should_fail: bool) -> Result<Arc<ReleaseEvent>, Error> {
        print(&format!("\nTwo teams merge. Calendar {CALENDAR} builds, tests and stages each merge.\n"))?;
        self.stage_all().await?;
        print(&format!(
            "\nAll four are candidates for production. {} approve {}, which supersedes the older one.\n",
            APPROVERS.join(" and "),
            APPROVED.key().name
        ))?;
        let deployed = self.take_to_production(&APPROVED).await?;
        self.feed.until(&PASSED_OVER.key(), ReleaseEvent::is_settled).await?;
        if !should_fail {
            return Ok(deployed);
        }
        print(&format!("\nThey also approve {}, whose deployment will fail.\n", LATEST.key().name))?;
        self.fleet.break_production_for(LATEST.namespace, LATEST.version).await?;
        self.take_to_production(&LATEST).await
    }

    async fn stage_all(&mut self) -> Result<(), Error> {
        self.create_release(&OTHER_TEAM).await?;
        for merge in [PASSED_OVER, APPROVED, LATEST] {
            self.create_release(&merge).await?;
            // If two were ready for staging at once, the newer would supersede the older there.
            self.feed.until(&merge.key(), |release| has_completed(release, "scan")).await?;
        }
        for merge in [OTHER_TEAM, PASSED_OVER, APPROVED, LATEST] {
            self.feed.until(&merge.key(), |release| offered_digest(release).is_some()).await?;
        }
        Ok(())
    }

    async fn create_release(&self, merge: &Merge) -> Result<(), Error> {
        let params = [("version", merge.version)].into_iter().chain(merge.has_migration.then_some(("migrate", "true")));
        let spec = ReleaseEventSpec {
            calendar: CALENDAR.to_owned(),
            release_name: Some(merge.service.to_owned()),
            params: params.map(|(name, value)| Param { name: name.into(), value: value.into() }).collect(),
            requested_by: Some(self.user.user_name().await?),
            ..ReleaseEventSpec::default()
        };
        let release = ReleaseEvent::new(&merge.key().name, spec);
        self.user.objects::<ReleaseEvent>(merge.namespace).create::<ReleaseEvent>(&release).await?;
        Ok(())
    }

    /// Approves the release, expedites it if the window is closed, and returns it once it has settled.
    async fn take_to_production(&mut self, merge: &Merge) -> Result<Arc<ReleaseEvent>, Error> {
        let key = merge.key();
        for approver in APPROVERS {
            let release = self.feed.until(&key, |release| offered_digest(release).is_some()).await?;
            let digest = offered_digest(&release).cloned();
            let spec = ReleaseActionSpec { digest, ..ReleaseActionSpec::on(&release, Verb::Approve, approver) };
            submit(&self.fleet.client_of(approver)?, &release, spec).await?;
            let has_approved =
                |it: &ReleaseEvent| it.execution().approvals.iter().flat_map(|it| &it.by).any(|by| by == approver);
            self.feed.until(&key, has_approved).await?;
        }
        let release = self.feed.until(&key, |release| release.is_settled() || closed_window(release).is_some()).await?;
        if let Some(why) = closed_window(&release) {
            print(&format!(
                "\nIt has its approvals, but {why}.\nThe demo does not wait for that, and treats it as a hotfix: \
                 yardmaster release expedite -n {} {}\n",
                key.namespace, key.name
            ))?;
            let spec = ReleaseActionSpec::on(&release, Verb::Expedite, &self.user.user_name().await?);
            submit(self.user, &release, spec).await?;
        }
        self.feed.until(&key, ReleaseEvent::is_settled).await
    }
}

/// Commands that work at any time of the week, with comments that say what they do.
pub fn things_to_try() -> Vec<String> {
    let (candidate, Merge { namespace, service, .. }) = (OTHER_TEAM.key(), LATEST);
    let command = |verb: &str| format!("yardmaster release {verb} -n {} {}", candidate.namespace, candidate.name);
    let [first_approval, second_approval] =
        APPROVERS.map(|name| format!("{} --yes --context {name}", command("approve")));
    vec![
        "yardmaster status -A".to_owned(),
        "yardmaster release list -A".to_owned(),
        command("describe"),
        "# Production opens Monday to Thursday, 09:30 to 16:00 in Berlin, except on holidays. Hotfixes skip that."
            .to_owned(),
        command("expedite"),
        "# You created this release, so two other people must approve it.".to_owned(),
        first_approval,
        second_approval,
        command("watch"),
        "# Merge again.".to_owned(),
        format!(
            "yardmaster release create -n {namespace} {service} -c {CALENDAR} -p version=1.5.0 --wait --until staging"
        ),
    ]
}

async fn submit(user: &Client, release: &ReleaseEvent, spec: ReleaseActionSpec) -> Result<(), Error> {
    let name = format!("{}-{}-{}", release.name_any(), spec.action, spec.by).to_lowercase();
    let actions = user.objects::<ReleaseAction>(&release.key().namespace);
    actions.create::<ReleaseAction>(&ReleaseAction::new(&name, spec)).await?;
    Ok(())
}

fn has_completed(release: &ReleaseEvent, stage: &str) -> bool {
    release.stages().iter().any(|it| it.name == stage && it.state == StageState::Completed)
}

fn offered_digest(release: &ReleaseEvent) -> Option<&String> {
    release.stage_waits().find_map(|(_, wait)| wait.digest.as_ref())
}

/// The hub's words for the wait, if the release waits for a window.
fn closed_window(release: &ReleaseEvent) -> Option<&String> {
    release.stage_waits().find(|(_, wait)| Reason::WindowClosed.is(wait)).map(|(_, wait)| &wait.message)
}
