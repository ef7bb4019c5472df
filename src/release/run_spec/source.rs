//! What a run executes, a Pipeline or a template, and the params and settings that go with that.

use super::params::{PREVIOUS, ParamScope};
use crate::api::{CalendarDefinition, OwedRollback, PipelineRef, Reason, RunSettings, Stage, Verify};
use crate::release::model::wait::{Because, Blocked, Gate};
use crate::release::store::calendar::Calendar;
use crate::tekton::merge_run_settings;
use crate::template::{Param, Params, Template};

/// What a run executes: the Pipeline that its stage's `pipelineRef` names, or a template of the whole PipelineRun.
#[derive(Debug)]
pub enum RunSource {
    Pipeline(PipelineRef),
    /// A stage's `rollbackRef`, which gets the values of `_previous` as its params.
    Restore(PipelineRef),
    Template(Template),
    /// A stage's `verify`. No run is made of it, but it is approved as one.
    Checks(Verify),
}

impl RunSource {
    pub fn of_stage(calendar: Calendar, stage: &Stage) -> Result<Self, Blocked> {
        match (&stage.verify, &stage.pipeline_ref) {
            (Some(verify), _) => Ok(Self::Checks(verify.clone())),
            (None, Some(pipeline)) => Ok(Self::Pipeline(pipeline.clone())),
            (None, None) => Self::template(calendar, &stage.name),
        }
    }

    /// The stage's `rollbackRef`, or else the template that the owed rollback names.
    pub fn of_rollback(calendar: Calendar, owed: &OwedRollback) -> Result<Self, Blocked> {
        match calendar.spec.stage(&owed.stage).and_then(|stage| stage.rollback_ref.as_ref()) {
            Some(pipeline) => Ok(Self::Restore(pipeline.clone())),
            None => Self::template(calendar, &owed.template),
        }
    }

    fn template(calendar: Calendar, name: &str) -> Result<Self, Blocked> {
        calendar.definition.template(name).cloned().map(Self::Template)
    }

    pub(super) fn pipeline_ref(&self) -> Option<&PipelineRef> {
        match self {
            Self::Pipeline(pipeline) | Self::Restore(pipeline) => Some(pipeline),
            Self::Template(_) | Self::Checks(_) => None,
        }
    }

    pub(super) fn reads_previous(&self) -> bool {
        match self {
            Self::Pipeline(_) | Self::Checks(_) => false,
            Self::Restore(_) => true,
            Self::Template(template) => template.source().contains(PREVIOUS),
        }
    }

    /// The params of a run on `cluster`. `previous` is the value of `_previous`, if the run reads it and there is one.
    pub(super) fn params(&self, scope: &ParamScope, cluster: &str, previous: Option<Param>) -> Result<Params, Blocked> {
        match (self, previous) {
            (Self::Restore(_), Some(Param::Map(values))) => Ok(scope.params_to_restore(values, cluster)),
            (Self::Restore(_), previous) => previous.iter().try_for_each(check_available).map(|()| Params::new()),
            (_, previous) => {
                let mut params = scope.params(cluster)?;
                params.extend(previous.map(|values| (PREVIOUS.to_owned(), values)));
                Ok(params)
            }
        }
    }
}

/// The calendar's `runDefaults` with the stage's `run`, which its rollback gets too.
pub(super) fn settings_for(
    calendar: &CalendarDefinition,
    stage: Option<&Stage>,
    source: &RunSource,
    is_rollback: bool,
) -> RunSettings {
    let mut settings = merge_run_settings(calendar.run_defaults.as_ref(), stage.and_then(|stage| stage.run.as_ref()));
    // Tekton fails a run whose `taskRunSpecs` name a task that its Pipeline lacks.
    let runs_the_stages_pipeline =
        source.pipeline_ref().is_some_and(|it| Some(it) == stage.and_then(|it| it.pipeline_ref.as_ref()));
    if is_rollback && !runs_the_stages_pipeline {
        settings.0.remove("taskRunSpecs");
    }
    settings
}

/// Closed if a value was too large to keep. Omitting the param would hide that, since the Pipeline would use its
/// default.
pub(super) fn check_available(param: &Param) -> Gate {
    match param {
        Param::Unavailable(why) => Err(Reason::ResultTooLarge.because(why)),
        Param::List(items) => items.iter().try_for_each(check_available),
        Param::Map(fields) => fields.values().try_for_each(check_available),
        _ => Ok(()),
    }
}
