//! Which releases go back or are imported, and which pins there are.

use serde_json::Value;

use super::definitions::{Params, worker_choice};
use super::graph;
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::json::Json;

pub fn goes_back(release: &Value) -> bool {
    release.has("spec.goBack")
}

pub fn is_ordinary(release: &Value) -> bool {
    !goes_back(release) && !release.has("spec.imported")
}

/// Whether the release goes back without gates. The rule on its acceptance checks that it may.
pub fn is_trusted(release: &Value) -> bool {
    release.has("status.goBack") && !release.has("status.goBack.gatedBecause")
}

/// The pins of the release's name.
pub fn pins<'a>(release: &'a Value, objects: &'a Objects) -> impl Iterator<Item = &'a Value> {
    let records = objects.all(Kind::Deployments);
    records.filter(|it| it.at("spec.releaseName") == release.at("spec.releaseName")).flat_map(|it| it.list("spec.pins"))
}

/// Whether a pin keeps an ordinary release from the stage.
pub fn is_pinned(release: &Value, stage: &Value, objects: &Objects) -> bool {
    let holds = |pin: &Value| pin["environment"] == stage["environment"] || pin.list("stages").contains(&stage["name"]);
    !goes_back(release) && pins(release, objects).any(holds)
}

/// The release of this object name, if it goes back.
pub fn going_back_named<'a>(name: &str, objects: &'a Objects) -> Option<&'a Value> {
    objects.get(Kind::Release, name).filter(|release| goes_back(release))
}

/// Whether the `live` calendar lacks the environment, has taken a stage out of it, or names other workers for one.
pub fn has_moved(sealed: &Value, live: &Value, environment: &str) -> bool {
    let [then, now] =
        [sealed, live].map(|it| it.named("environments", environment).map(|it| (&it["cluster"], &it["placement"])));
    let is_elsewhere = |stage: &Value| {
        let [before, after] = [sealed, live].map(|it| worker_choice(stage, it, &Params::new()));
        match live.named("pipelines", stage.text("name")) {
            Some(kept) => kept["environment"] != environment || (!stage.has("verify") && before != after),
            None => !stage.has("verify") && then != now,
        }
    };
    then.is_none() || now.is_none() || graph::stages_in(sealed, environment).any(is_elsewhere)
}

/// The gates of today's calendar that a release which goes back may have to pass, whatever its revision has.
pub fn gates_of_today<'a>(release: &'a Value, live: &'a Value) -> impl Iterator<Item = &'a Value> {
    let environment = release.text("spec.goBack.environment");
    let stages = graph::stages_in(live, environment).chain(graph::needed_from_outside(live, environment));
    let with_environments = stages.flat_map(|it| [Some(it), live.named("environments", it.text("environment"))]);
    with_environments.flatten().filter(|it| it["approval"] == "Required")
}
