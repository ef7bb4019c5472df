//! A release's own params and version, as its amendments have changed them.

use super::names::short_version;
use super::{Amendment, Param, Phase, Reason, ReleaseEvent, RunRecord, as_count, params_after};

impl ReleaseEvent {
    /// The release's own params, with every amendment applied.
    pub fn params(&self) -> Vec<&Param> {
        params_after(&self.spec.params, self.amendments())
    }

    /// The release's own params, as they were for one attempt.
    pub fn params_of(&self, attempt: &RunRecord) -> Vec<&Param> {
        let all = self.amendments();
        params_after(&self.spec.params, all.get(..as_count(attempt.amendment)).unwrap_or(all))
    }

    /// The version that the release had for one attempt or, for `None`, has now. If the status has none, the param
    /// `version_param` stands in.
    pub fn version_for(&self, attempt: Option<&RunRecord>, version_param: &str) -> Option<String> {
        let stored = match attempt.and_then(|attempt| self.amendments().get(as_count(attempt.amendment))) {
            Some(next_amendment) => next_amendment.previous_version.as_ref(),
            None => self.status.as_ref().and_then(|status| status.version.as_ref()),
        };
        let params = || attempt.map_or_else(|| self.params(), |attempt| self.params_of(attempt));
        stored.cloned().or_else(|| Some(short_version(&params().iter().find(|it| it.name == version_param)?.value)))
    }

    pub fn amendments(&self) -> &[Amendment] {
        self.status.as_ref().map_or(&[], |status| &status.amendments)
    }

    pub fn amendment_count(&self) -> i32 {
        self.amendments().len().try_into().unwrap_or(i32::MAX)
    }

    pub fn can_be_amended(&self) -> bool {
        !matches!(self.phase(), Phase::Completed | Phase::Superseded)
            && self.overtaken_by().is_none()
            && self.is_ordinary()
    }

    /// Whether even an Amend that changes nothing would help. It gives a re-created release a creator, and replaces an
    /// approval whose followed definitions are lost.
    pub fn benefits_from_empty_amend(&self) -> bool {
        self.is_recreated() || self.has_lost_a_revision() || self.waiting().is_some_and(|it| Reason::Followers.is(it))
    }
}
