//! The names that every history uses.

pub type Worker = &'static str;

pub const WORKERS: [Worker; 3] = ["east", "west", "north"];
pub const POLICIES: [&str; 2] = ["near", "far"];
pub const NAMESPACE: &str = "team";
pub const HUB_NAMESPACE: &str = "yardmaster-system";
pub const CALENDAR: &str = "shop";

/// The ConfigMap or Secret that has the calendar's templates.
pub const TEMPLATES: &str = "stages";

pub const STAGES: [&str; 6] = ["open", "build", "deploy", "verify", "close", "audit"];

pub const FINALLY_STAGES: [&str; 2] = ["tidy", "report"];
pub const ENVIRONMENTS: [&str; 4] = ["test", "staging", "prod", "edge"];

/// The namespace of the calendar, its templates and the policies, in a history where the calendar is shared.
pub const PLATFORM_NAMESPACE: &str = "platform";

/// The last is a ServiceAccount, and so no person.
pub const USERS: [&str; 4] = ["ada", "bob", "cy", "system:serviceaccount:ci:bot"];

pub const PROVIDER: &str = "metrics";
pub const BUCKET: &str = "archive";
/// What a rollout's query has in place of a stage's name.
pub const EACH_WAVE: &str = "wave";
pub const RELEASE_NAMES: [&str; 3] = ["api", "web", "db"];

/// The reason that Tekton gives a run that it has failed to cancel.
pub const COULDNT_CANCEL: &str = "PipelineRunCouldntCancel";

/// The result that only this stage gives. Its value is the run's UID.
pub fn own_result(stage: &str) -> String {
    format!("from_{stage}")
}
