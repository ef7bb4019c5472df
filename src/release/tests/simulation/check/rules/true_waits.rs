//! Whether the cause that a wait names is true.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::check::query::progress::{self, is_busy, is_group};
use crate::release::tests::simulation::check::query::{
    conditions, definitions, environments, going_back, graph, groups, policies, run_after, series, time,
};
use crate::release::tests::simulation::check::result::{CheckResult, ensure};
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{POLICIES, TEMPLATES, WORKERS};

pub fn check_wait_is_true(
    owner: &Value,
    (stage_name, waiting): (&str, &Value),
    truth: &Objects,
    now: Timestamp,
) -> CheckResult {
    ensure!(!waiting.text("message").is_empty(), "neither moves nor says why");
    let until = waiting.time("until");
    ensure!(until.is_none_or(|until| until > now), "waits until a time that has passed");
    let calendar = truth.calendar().unwrap_or(&Value::Null);
    let wait = Wait {
        owner,
        stage_name,
        waiting,
        truth,
        now,
        until,
        calendar,
        group: if is_group(owner) { Some(owner) } else { groups::group_of(owner, truth) },
    };
    ensure!(wait.is_true(), "waits for a cause that is not true");
    waiting.time("goesOnAt").map_or(Ok(()), |time| wait.check_can_go_on_at(time))?;
    let hides_an_approval = waiting.text("also.reason") == "Approval";
    ensure!(!hides_an_approval || wait.lacks_approval(), "also waits for an approval that it has");
    Ok(())
}

struct Wait<'a> {
    owner: &'a Value,
    stage_name: &'a str,
    waiting: &'a Value,
    group: Option<&'a Value>,
    calendar: &'a Value,
    truth: &'a Objects,
    now: Timestamp,
    until: Option<Timestamp>,
}

impl<'a> Wait<'a> {
    fn is_true(&self) -> bool {
        let (owner, truth) = (self.owner, self.truth);
        let other = truth.get(Kind::Release, self.waiting.text("release"));
        let is_finally = self.definition().named("finally", self.stage_name).is_some();
        match self.waiting.text("reason") {
            "Frozen" if is_finally => self.is_frozen_hard(),
            "Paused" | "CalendarPaused" | "ClusterPaused" | "CalendarClosed" | "WindowClosed" | "Approval"
            | "NotDue" | "ConditionError" | "CalendarNotFound" | "Predecessor"
                if is_finally =>
            {
                false
            }
            "Finally" => owner.has("status.ending.owed"),
            "ConditionError" => {
                let own = definitions::params(self.leader(), truth);
                conditions::evaluate(self.stage(), false, &own, self.leader()).is_none()
            }
            "WindowClosed" => self.is_window_closed(),
            "Paused" => owner.flag("spec.paused") || self.leader().flag("spec.paused"),
            "CalendarPaused" => self.calendar.flag("spec.paused"),
            "CalendarNotFound" => self.calendar.is_null(),
            "TemplateNotFound" => {
                truth.get(Kind::Templates, TEMPLATES).is_none() && !self.stage_owner().has("status.revision")
            }
            "Held" => groups::releases_of(self.stage_owner(), truth)
                .iter()
                .any(|release| !release.hub_metadata("held").is_empty()),
            "Deleting" => self.is_deletion_blocked(),
            "InvalidParams" => self.has_a_refused_param(),
            "InvalidRunAfter" => owner.list("spec.runAfter").iter().any(|entry| {
                entry.has("pipeline") && definitions::stage(owner, entry.text("pipeline"), truth).is_null()
            }),
            "NoAuthor" => self.lacks_an_author(),
            "ClusterNotFound" => WORKERS.iter().any(|worker| truth.get(Kind::Cluster, worker).is_none()),
            "ClusterPaused" => truth.all(Kind::Cluster).any(|cluster| cluster.flag("spec.paused")),
            "PolicyNotFound" => POLICIES.iter().any(|name| truth.get(Kind::Policy, name).is_none()),
            "Unschedulable" => self.fits_nowhere(),
            // Nothing runs at rest, so nobody would ever leave the queue.
            "Queued" => false,
            "Approval" => self.lacks_approval(),
            "NotDue" => {
                // A `when` is evaluated once the release is due.
                let for_condition = self.leader().time("status.time").filter(|_| self.stage().has("when"));
                self.until.is_some() && [self.stage_time(), for_condition].contains(&self.until)
            }
            "Soaking" => self.is_soaking(),
            "CalendarClosed" => self.is_closed_until_then(self.calendar),
            "Frozen" => self.freezes().next().is_some() || self.is_closed_until_then(self.calendar),
            "Turn" => {
                other.is_some_and(|other| series::share_a_release_name(owner, other) && self.is_the_turn_of(other))
            }
            "Predecessor" | "PredecessorFailed" if self.is_blocked_by_a_group() => true,
            "Predecessor" => other.is_some_and(|other| self.is_blocked_by(other)),
            "PredecessorFailed" => other.is_none_or(|other| {
                self.is_blocked_by(other) && run_after::has_failed_or_is_blocked_by_failure(other, truth)
            }),
            "PredecessorNotFound" => self.lacks_a_predecessor(),
            "MemberFailed" => self.stage().flag("requireAllSucceeded") && self.has_a_failed_member(),
            "SharedStage" | "GroupMembers" => self.group.is_some(),
            "Pinned" => going_back::is_pinned(owner, self.stage(), truth),
            "EnvironmentMoved" => {
                going_back::goes_back(owner)
                    && going_back::has_moved(
                        self.definition(),
                        &self.calendar["spec"],
                        self.stage().text("environment"),
                    )
            }
            "Cycle" => true,
            _ => false,
        }
    }

    /// The time that a wait promises lies ahead, needs no person, and is neither closed nor frozen.
    fn check_can_go_on_at(&self, time: Timestamp) -> CheckResult {
        ensure!(time > self.now, "promises a time that has passed");
        ensure!(!self.waiting.has("digest") && !self.waiting.has("also"), "promises a time although it needs a person");
        let is_one_run = policies::placement(self.stage_owner(), self.stage_name).is_none();
        ensure!(!is_one_run || self.until.is_some_and(|until| until <= time), "promises a time before its wait ends");

        let releases = groups::releases_of(self.stage_owner(), self.truth);
        let may_pass = releases.iter().any(|release| progress::has_applied(release, "Expedite"))
            || self.definition().named("finally", self.stage_name).is_some();
        let is_frozen =
            |worker: &&str| time::freezes(self.truth, worker, time).any(|it| !may_pass || it.flag("spec.hard"));
        let is_open = (may_pass || time::is_open(self.calendar, time)) && !WORKERS.iter().all(is_frozen);
        // A stage whose `when` is false is skipped whatever is closed.
        ensure!(is_open || self.stage().has("when"), "promises a time that is closed or frozen");
        Ok(())
    }

    /// A member at a shared stage shows what its group waits for.
    fn stage(&self) -> &'a Value {
        definitions::stage(self.stage_owner(), self.stage_name, self.truth)
    }

    fn definition(&self) -> &'a Value {
        definitions::definition(self.stage_owner(), self.truth)
    }

    /// Whoever runs the stage: the group if it is a shared one, and otherwise the waiting owner.
    fn stage_owner(&self) -> &'a Value {
        self.group
            .filter(|_| progress::is_shared(self.owner, definitions::stage(self.owner, self.stage_name, self.truth)))
            .unwrap_or(self.owner)
    }

    /// The release whose time and pause the stage follows.
    fn leader(&self) -> &'a Value {
        let stage_owner = self.stage_owner();
        self.truth
            .get(Kind::Release, stage_owner.text("status.leader"))
            .filter(|_| is_group(stage_owner))
            .unwrap_or(self.owner)
    }

    /// The spec of the policy that the stage began under, or else of the one that its params name.
    fn policy(&self) -> &'a Value {
        let (stage_owner, stage) = (self.stage_owner(), self.stage().text("name"));
        let has_begun =
            progress::own_records(stage_owner).any(|record| record["pipeline"] == stage && record.has("replica"));
        let own = definitions::params(self.leader(), self.truth);
        let (_, name) = definitions::worker_choice(self.stage(), self.definition(), &own);
        let named = self.truth.get(Kind::Policy, &name).map(|policy| &policy["spec"]);
        policies::policy(stage_owner, stage, self.truth).filter(|_| has_begun).or(named).unwrap_or(&Value::Null)
    }

    fn fits_nowhere(&self) -> bool {
        let (policy, stage, truth, now) = (self.policy(), self.stage().text("name"), self.truth, self.now);
        let placement = policies::placement(self.stage_owner(), stage).unwrap_or(&Value::Null);
        let shares = placement.list("clusters");
        let is_avoided = |worker: &str| {
            policies::is_evicted(self.leader(), worker, now)
                || policies::was_recently_moved_from(self.stage_owner(), stage, worker, now)
        };
        if placement["mode"] == "Duplicate" && shares.iter().any(|share| is_avoided(share.text("cluster"))) {
            return true;
        }
        let is_full = |worker: &str| {
            let given =
                shares.iter().find(|share| share["cluster"] == worker).map(|share| share.list("replicas").len());
            let listing = policy.list("placement").iter().find(|entry| entry["cluster"] == worker);
            let most = listing.and_then(|entry| entry.at("preferences.maxReplicas").as_u64());
            given.zip(most).is_some_and(|(given, most)| given as u64 >= most)
                || (given.is_none() && policy["maxClusters"].as_u64().is_some_and(|most| shares.len() as u64 >= most))
        };
        !policy.is_null()
            && policies::matching_workers(policy, truth).all(|worker| {
                is_avoided(worker) || policies::is_worker_unavailable(worker, truth, now) || is_full(worker)
            })
    }

    /// Whether an approval gate at or before the stage has no approval, a void one, or too few approvers for the digest
    /// shown.
    fn lacks_approval(&self) -> bool {
        let (stage_owner, stage, digest) = (self.stage_owner(), self.stage(), self.waiting.text("digest"));
        let definitions = [self.definition(), &self.calendar["spec"]];
        let gates_of = |stage: &'a Value| {
            definitions.map(|it| {
                [
                    it.named("pipelines", stage.text("name")),
                    it.named("environments", stage.text("environment")),
                    self.added_environment(stage),
                ]
            })
        };
        let stages = graph::ancestors(self.definition(), self.stage_name).into_iter().chain([stage]);
        let sealed_and_live = Vec::from_iter(stages.map(gates_of));
        let rules = sealed_and_live.iter().copied().flatten().flatten().flatten();
        let mut gates: Vec<_> = rules.filter(|it| it["approval"] == "Required").collect();
        gates.extend(going_back::gates_of_today(self.owner, definitions[1]));
        let counts: Vec<_> = gates.iter().filter_map(|rule| rule.at("approvalPolicy.count").as_u64()).collect();
        // An Approve adds nobody to a gate that is approved already, and an edit may ask for more approvers later.
        let policy = |rule: Option<&'a Value>| rule.map(|it| &it["approvalPolicy"]);
        let differs = |[sealed, live]: &[[Option<&'a Value>; 3]; 2]| {
            let [.., added_environment] = sealed;
            added_environment.is_some() || sealed.map(policy) != live.map(policy)
        };
        let is_edited = going_back::goes_back(self.owner) || sealed_and_live.iter().any(differs);
        let stored = stage_owner.list("status.approvals").iter().find(|it| is_edited && it["digest"] == digest);
        let was_added = |by: &&str| stored.is_none_or(|it| it.list("by").iter().any(|name| name == by));
        let approvals =
            progress::applied_actions(stage_owner, "Approve").filter(|approval| approval["digest"] == digest);
        let people = approvals.map(|approval| approval.text("by")).filter(|by| self.counts_as_approver(by));
        let people: BTreeSet<_> = people.filter(was_added).collect();
        let is_short = match counts.iter().max() {
            Some(count) => (people.len() as u64) < *count,
            None => !progress::applied_actions(stage_owner, "Approve").any(|approval| approval["digest"] == digest),
        };
        !gates.is_empty() && !digest.is_empty() && is_short
    }

    /// Whether every `approvalPolicy` counts that user.
    fn counts_as_approver(&self, user: &str) -> bool {
        let is_an_author = |release: &&Value| definitions::authors(release, self.truth).any(|name| name == user);
        definitions::is_a_person(user) && !groups::releases_of(self.stage_owner(), self.truth).iter().any(is_an_author)
    }

    fn lacks_an_author(&self) -> bool {
        let has_no_author = |release: &&Value| match release.flag("status.recreated") {
            true => !definitions::amendments(release, self.truth).any(|it| definitions::is_a_person(it.text("by"))),
            false => !definitions::authors(release, self.truth).any(definitions::is_a_person),
        };
        let both =
            [definitions::definition(self.stage_owner(), self.truth), definitions::definition_at("", self.truth)];
        both.into_iter()
            .flat_map(|it| it.list("pipelines").iter().chain(it.list("environments")))
            .any(|gate| gate.has("approvalPolicy"))
            && groups::releases_of(self.stage_owner(), self.truth).iter().any(has_no_author)
    }

    fn has_a_refused_param(&self) -> bool {
        let definition = definitions::definition(self.stage_owner(), self.truth);
        !progress::has_started(self.stage_owner())
            && definitions::has_a_refused_param(self.leader(), definition, self.truth)
    }

    /// Nothing runs at rest, so a deleted release can only be waiting for a rollback that a pause blocks, or for a
    /// `finally` stage that a hard freeze or the soak of its last wave does.
    fn is_deletion_blocked(&self) -> bool {
        let (owner, group) = (self.owner, self.group.filter(|_| groups::leads_a_busy_group(self.owner, self.truth)));
        let is_paused = self.calendar.flag("spec.paused") || owner.flag("spec.paused");
        match is_busy(owner) {
            true if owner.has("status.rollbacksOwed") => owner.is_deleting() && is_paused,
            true => owner.is_deleting() && (self.is_frozen_hard() || self.is_soaking()),
            false => owner.is_deleting() && group.is_some() || self.leader().is_deleting(),
        }
    }

    /// A soak counts from the whole second after the hub saw the run end.
    fn is_soaking(&self) -> bool {
        let soaks = [self.stage().text("soakBefore"), self.policy().text("rollout.soak")].map(time::duration);
        self.until
            .is_some_and(|until| soaks.iter().any(|soak| until <= self.now + *soak + SignedDuration::from_secs(1)))
    }

    fn stage_time(&self) -> Option<Timestamp> {
        Some(time::add_offset(self.calendar, self.leader().time("status.time")?, self.stage().text("timeOffset")))
    }

    /// Windows open on the hour, so looking at each hour on the way misses none.
    fn is_closed_until_then(&self, calendar: &Value) -> bool {
        let Some(until) = self.until else { return false };
        let hours = (self.now.as_second() / 3600 + 1..).map(|hour| Timestamp::from_second(hour * 3600).unwrap());
        let mut on_the_way =
            hours.take_while(|hour| *hour < until).chain([self.now, until - SignedDuration::from_secs(1)]);
        time::is_open(calendar, until) && !on_the_way.any(|time| time::is_open(calendar, time))
    }

    fn freezes(&self) -> impl Iterator<Item = &Value> {
        WORKERS.iter().flat_map(|worker| time::freezes(self.truth, worker, self.now))
    }

    fn is_frozen_hard(&self) -> bool {
        self.freezes().any(|freeze| freeze.flag("spec.hard"))
    }

    fn is_window_closed(&self) -> bool {
        let own = Some(self.stage().text("environment")).filter(|it| !environments::is_inside(self.owner, it));
        let mut to_enter = own.into_iter().chain(self.added_environment(self.stage()).map(|it| it.text("name")));
        !progress::has_applied(self.owner, "Expedite")
            && to_enter.any(|it| self.is_closed_until_then(&environments::window(self.definition(), it, self.truth)))
    }

    fn added_environment(&self, stage: &Value) -> Option<&'a Value> {
        environments::added_at(stage.text("name"), self.definition(), &self.calendar["spec"])
    }

    /// With environments, a release waits for one that is inside, for a newer one that is ready, or in a sequential
    /// environment for an older one.
    fn is_the_turn_of(&self, other: &Value) -> bool {
        let (owner, environment) = (self.owner, self.stage().text("environment"));
        // The hub numbers a release that goes back as it creates it, even if it has yet to see an older one.
        let is_older = series::is_older(other, owner)
            || going_back::goes_back(other) && other.number("status.sequence") < owner.number("status.sequence");
        if !environments::take_turns_by_environment(owner, self.truth) {
            return is_older
                || is_busy(other)
                || environments::is_inside_any(other)
                || environments::status_in(other, environment)["state"] == "Ready";
        }
        let definitions = [self.definition(), definitions::definition(other, self.truth), &self.calendar["spec"]];
        let is_sequential = definitions.iter().any(|definition| environments::is_sequential(definition, environment));
        let has_yet_to_pass =
            !other.is_finished() && environments::has_stages_left_in(other, definitions[1], environment);
        !environment.is_empty()
            && !environments::is_inside(owner, environment)
            && match environments::status_in(other, environment).text("state") {
                "Inside" => true,
                "Ready" if !is_older => true,
                _ => is_older && is_sequential && has_yet_to_pass,
            }
    }

    fn is_blocked_by(&self, other: &Value) -> bool {
        let Some(entry) = self.owner.named("spec.runAfter", other.text("spec.releaseName")) else { return false };
        let is_unmet = |stage: &Value| {
            progress::is_rolled_back(other)
                || !run_after::is_entry_met(self.owner, entry, stage.text("name"), self.truth)
        };
        // A release enters an environment only once all of its stages there may start.
        let stages = graph::stages_in(self.definition(), self.stage().text("environment")).chain([self.stage()]);
        stages.filter(|stage| stage["afterPolicy"] != "Ignore").any(is_unmet)
    }

    fn is_blocked_by_a_group(&self) -> bool {
        let mut members = run_after::unfinished_groups_of_predecessors(self.owner, self.truth)
            .flat_map(|group| groups::members(group, self.truth));
        members.any(|member| member.text("status.phase") == "Completed" && self.is_blocked_by(member))
    }

    fn lacks_a_predecessor(&self) -> bool {
        let is_awaited = |entry: &&Value| {
            !entry.flag("optional") || run_after::bound_predecessor(self.owner, entry, self.truth).is_some()
        };
        self.owner.list("spec.runAfter").iter().filter(is_awaited).any(|entry| {
            let binding = self.owner.named("status.runAfter", entry.text("name"));
            // A release that goes back supersedes the predecessor without taking its place.
            let ran_before = |other: &Value| {
                let is_earlier =
                    |it: &Value| it.flag("fixed") && other.number("status.sequence") < it.number("sequence");
                other.is_finished() && binding.is_some_and(is_earlier)
            };
            let is_candidate = |other: &Value| {
                other.text("spec.releaseName") == entry.text("name")
                    && other.text("status.phase") != "Superseded"
                    && going_back::is_ordinary(other)
                    && !ran_before(other)
            };
            binding.is_some_and(|binding| self.truth.owner(binding.text("key")).is_none())
                || !self.truth.all(Kind::Release).any(is_candidate)
        })
    }

    fn has_a_failed_member(&self) -> bool {
        let group = self.stage_owner();
        let members = groups::members(group, self.truth);
        members.len() < group.list("status.members").len()
            || members.iter().any(|member| {
                member.is_deleting() || run_after::has_failed_or_is_blocked_by_failure(member, self.truth)
            })
    }
}
