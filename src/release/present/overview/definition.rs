//! The stages and params that a release runs with, for users who may not read its `ReleaseRevision`.

use crate::api::end_reasons::CONDITION_FALSE;
use crate::api::{
    ApprovalRequirement, CalendarChange, CalendarInput, CalendarParam, Environment, ExecutionStatus, Param,
    ReleaseCalendar, ReleaseEvent, Stage, StageGraph,
};

/// The sealed stages, environments and params, or the calendar's until the release is sealed.
#[derive(Clone, Copy)]
pub struct VisibleDefinition<'a> {
    pub stages: &'a [Stage],
    pub finally: &'a [Stage],
    pub environments: &'a [Environment],
    params: &'a [CalendarParam],
    /// Empty where `params` has their defaults already.
    inputs: &'a [CalendarInput],
}

impl<'a> VisibleDefinition<'a> {
    /// `None` if the release's status has no copy of them, and the calendar may differ from what was sealed.
    pub fn of(release: &'a ReleaseEvent, calendar: Option<&'a ReleaseCalendar>) -> Option<Self> {
        match calendar_change(release) {
            Some(CalendarChange { pipelines, finally, environments, params, .. }) => {
                Some(Self { stages: pipelines, finally, environments, params, inputs: &[] })
            }
            None => Self::of_revision(release.execution().revision.as_ref(), calendar?),
        }
    }

    /// The calendar's stages and params, if nothing is sealed yet or the calendar is still at the `sealed` revision.
    pub fn of_revision(sealed: Option<&String>, calendar: &'a ReleaseCalendar) -> Option<Self> {
        let is_the_same =
            sealed.is_none() || calendar_status_is_current(calendar) && latest_revision(calendar) == sealed;
        let spec = &calendar.spec;
        is_the_same.then_some(Self {
            stages: &spec.pipelines,
            finally: &spec.finally,
            environments: &spec.environments,
            params: &spec.params,
            inputs: spec.inputs.as_deref().unwrap_or_default(),
        })
    }

    /// The stage of that name, which may be a `finally` stage.
    pub fn stage(self, name: &str) -> Option<&'a Stage> {
        self.stages.iter().chain(self.finally).find(|stage| stage.name == name)
    }

    pub fn graph(self) -> StageGraph {
        StageGraph::new(self.stages).unwrap_or_else(|_| StageGraph::in_listed_order(self.stages))
    }

    /// The approval gates that cover stage `name`, as `status.approvals` names them. The gate of a stage that was
    /// skipped for its `when` does not count, nor does one that the `live` calendar got after the release had passed
    /// it.
    pub fn gates_covering(
        self,
        graph: &StageGraph,
        name: &str,
        (live, execution): (Option<&ReleaseCalendar>, &ExecutionStatus),
    ) -> Vec<String> {
        let is_required = |approval| approval == ApprovalRequirement::Required;
        let of_stage = |name: &str| {
            let is_a_gate = |stages: &[Stage]| stages.iter().any(|it| it.name == name && is_required(it.approval));
            let done = || execution.finished_stage_records(name);
            let is_added = live.is_some_and(|it| is_a_gate(&it.spec.pipelines))
                && (done().is_none() || execution.approval(name).is_some());
            let was_ruled_out = || done().into_iter().flatten().any(|record| record.has_reason(CONDITION_FALSE));
            ((is_a_gate(self.stages) || is_added) && !was_ruled_out()).then(|| name.to_owned())
        };
        let of_environment = |name: &str| {
            let is_gated = |all: &[Environment]| all.iter().any(|it| it.name == name && is_required(it.approval));
            let gate = Environment::gate_name(name);
            let is_added = live.is_some_and(|it| is_gated(&it.spec.environments))
                && (!execution.is_inside(name) || execution.approval(&gate).is_some());
            (is_gated(self.environments) || is_added).then_some(gate)
        };
        graph.gates_covering(name, of_stage, of_environment)
    }

    /// The other stages that an approval at `gate` covers, if it is given at stage `name`. That stage's ancestors are
    /// done by then, and so are left out.
    pub fn covered_after(
        self,
        name: &str,
        gate: &str,
        state: (Option<&ReleaseCalendar>, &ExecutionStatus),
    ) -> Vec<&'a Stage> {
        let graph = self.graph();
        let others = graph.names().filter(|other| *other != name && !graph.is_ancestor(other, name));
        let covered = others.filter(|other| self.gates_covering(&graph, other, state).iter().any(|it| it == gate));
        covered.filter_map(|other| self.stage(other)).collect()
    }

    /// The calendar's params, and then the defaults of its inputs.
    fn default_params(self) -> impl Iterator<Item = Param> {
        let unset = self.inputs.iter().filter(move |input| self.params.iter().all(|it| it.param.name != input.name));
        let defaults =
            unset.filter_map(|input| Some(Param { name: input.name.clone(), value: input.default.clone()? }));
        self.params.iter().map(|it| it.param.clone()).chain(defaults)
    }
}

/// The calendar's params and defaults that the release's own, as amended, do not replace.
pub fn inherited_params(release: &ReleaseEvent, definition: Option<VisibleDefinition>) -> Vec<Param> {
    // The current calendar says nothing about a release that ended without being sealed.
    let definition = definition.filter(|_| release.execution().revision.is_some() || !release.phase().is_finished());
    let (own, all) = (release.params(), definition.into_iter().flat_map(VisibleDefinition::default_params));
    all.filter(|param| own.iter().all(|own| own.name != param.name)).collect()
}

pub fn calendar_change(release: &ReleaseEvent) -> Option<&CalendarChange> {
    release.status.as_ref()?.calendar_changed.as_ref()
}

/// The revision that a release would be sealed with now.
pub fn latest_revision(calendar: &ReleaseCalendar) -> Option<&String> {
    calendar.status.as_ref()?.revision.as_ref()
}

/// Whether the hub has seen the calendar's last edit.
pub fn calendar_status_is_current(calendar: &ReleaseCalendar) -> bool {
    calendar.status.as_ref().and_then(|status| status.observed_generation) == calendar.metadata.generation
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn calendar(generation: i64, stages: &Value) -> ReleaseCalendar {
        let status = json!({"observedGeneration": 1, "revision": "new"});
        let calendar = json!({"metadata": {"generation": generation}, "spec": {"pipelines": stages}, "status": status});
        serde_json::from_value(calendar).unwrap()
    }

    #[test]
    fn the_live_calendar_never_stands_in_for_a_revision_that_it_may_differ_from() {
        let kept = json!({"revision": "old", "calendarChanged": {"revision": "new", "pipelines": [{"name": "kept"}]}});
        let cases = [
            (Value::Null, 2, Some("live")),
            (json!({"revision": "new"}), 1, Some("live")),
            (json!({"revision": "new"}), 2, None),
            (json!({"revision": "old"}), 1, None),
            (kept, 1, Some("kept")),
        ];
        for (status, generation, expected) in cases {
            let release = json!({"metadata": {}, "spec": {"calendar": "shop"}, "status": status});
            let (release, live) =
                (serde_json::from_value(release).unwrap(), calendar(generation, &json!([{"name": "live"}])));
            assert_eq!(
                VisibleDefinition::of(&release, Some(&live)).map(|it| &*it.stages[0].name),
                expected,
                "{status}"
            );
        }
    }

    #[test]
    fn an_approval_covers_the_stages_up_to_the_next_sealed_or_live_gate() {
        let gate = |name| json!({"name": name, "approval": "Required"});
        let sealed = calendar(1, &json!([gate("a"), {"name": "b"}, {"name": "c"}, gate("d"), {"name": "e"}]));
        let definition = VisibleDefinition::of_revision(None, &sealed).unwrap();
        let covered = |live| {
            definition
                .covered_after("a", "a", (live, &Default::default()))
                .iter()
                .map(|it| &*it.name)
                .collect::<Vec<_>>()
        };
        let stricter = calendar(1, &json!([gate("c")]));
        assert_eq!((covered(None), covered(Some(&stricter))), (vec!["b", "c"], vec!["b"]));
    }

    #[test]
    fn an_environments_approval_covers_all_of_its_stages_and_none_on_another_branch() {
        let stages = json!([
            {"name": "build"},
            {"name": "migrate", "environment": "production"},
            {"name": "deploy", "environment": "production", "needs": ["build"]},
            {"name": "switch", "environment": "production", "approval": "Required"},
            {"name": "docs", "needs": ["build"]},
        ]);
        let mut calendar = calendar(1, &stages);
        calendar.spec.environments =
            serde_json::from_value(json!([{"name": "production", "approval": "Required"}])).unwrap();
        let definition = VisibleDefinition::of_revision(None, &calendar).unwrap();
        let covered = |at, gate| {
            Vec::from_iter(definition.covered_after(at, gate, (None, &Default::default())).iter().map(|it| &*it.name))
        };
        assert_eq!(covered("migrate", "environment/production"), ["deploy", "switch"]);
        assert_eq!(covered("deploy", "environment/production"), ["migrate", "switch"]);
        assert_eq!(covered("switch", "switch"), [""; 0]);
    }

    #[test]
    fn the_gate_of_a_stage_that_its_when_skipped_leaves_the_earlier_gate_in_force() {
        let gate = |name| json!({"name": name, "approval": "Required"});
        let calendar = calendar(1, &json!([gate("a"), gate("b"), {"name": "c"}]));
        let definition = VisibleDefinition::of_revision(None, &calendar).unwrap();
        for (reason, expected) in [(None, "b"), (Some(CONDITION_FALSE), "a")] {
            let record = json!({"pipeline": "b", "attempt": 1, "status": "Skipped", "reason": reason});
            let execution = serde_json::from_value(json!({"pipelineRuns": [record]})).unwrap();
            assert_eq!(definition.gates_covering(&definition.graph(), "c", (None, &execution)), [expected]);
        }
    }

    #[test]
    fn a_release_inherits_the_defaults_of_the_inputs_that_it_does_not_set() {
        let inputs = json!([{"name": "a", "default": "1"}, {"name": "b", "default": "2"}, {"name": "c"}]);
        let mut calendar = calendar(1, &json!([]));
        calendar.spec.inputs = serde_json::from_value(inputs).unwrap();
        let release = json!({"metadata": {}, "spec": {"calendar": "shop", "params": [{"name": "a", "value": "3"}]}});
        let release = serde_json::from_value(release).unwrap();
        let inherited = inherited_params(&release, VisibleDefinition::of(&release, Some(&calendar)));
        assert_eq!(inherited, [Param { name: "b".into(), value: "2".into() }]);
    }
}
