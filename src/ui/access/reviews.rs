//! Asking the API server what a person may do, and remembering the answers briefly.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::authorization::v1::{SelfSubjectAccessReview, SubjectAccessReview};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::right::Right;
use crate::api::names::Digest;
use crate::runtime::client::{ApiError, Client};
use crate::ui::person::Person;

/// An open page asks again every 10 s, so a revoked right ends within the sum of the two.
const MAX_AGE: Duration = Duration::from_secs(30);

/// Reviews for pages and reviews for writes each have this limit, so that open pages delay nobody's action.
const CONCURRENCY: usize = 16;

/// Whose rights are reviewed.
pub enum Subject {
    /// The client's own user.
    Client,
    /// With a digest of the name and the groups.
    Other(Person, String),
}

impl Subject {
    pub fn other(person: Person) -> Self {
        let digest = Digest::of(&Vec::from_iter([&person.name].into_iter().chain(&person.groups).map(String::as_str)));
        Self::Other(person, digest)
    }
}

/// By the subject's digest and the right: when it was asked, and the answer once that is there.
type Answers = HashMap<(String, Right), (Instant, Arc<OnceCell<bool>>)>;

pub struct Reviews {
    for_pages: Client,
    for_writes: Client,
    /// With the time at which the old ones were last dropped.
    answers: Mutex<(Answers, Instant)>,
}

impl Reviews {
    pub fn new(client: &Client) -> Self {
        let [for_pages, for_writes] = [(); 2].map(|()| client.with_own_limit(CONCURRENCY));
        Self { for_pages, for_writes, answers: Mutex::new((HashMap::new(), Instant::now())) }
    }

    /// An answer that is at most [`MAX_AGE`] old. Callers with the same question share one request.
    pub async fn recent(&self, subject: &Subject, right: &Right) -> Result<bool, ApiError> {
        let answer = self.answer_to(subject, right);
        answer.get_or_try_init(|| Self::ask(&self.for_pages, subject, right)).await.copied()
    }

    fn answer_to(&self, subject: &Subject, right: &Right) -> Arc<OnceCell<bool>> {
        let (answers, pruned) = &mut *self.answers.lock();
        if pruned.elapsed() > MAX_AGE {
            answers.retain(|_, (asked, _)| asked.elapsed() < MAX_AGE);
            *pruned = Instant::now();
        }
        let digest = if let Subject::Other(_, digest) = subject { digest.clone() } else { String::new() };
        let unanswered = || (Instant::now(), Arc::default());
        let answer = answers.entry((digest, right.clone())).or_insert_with(unanswered);
        if answer.0.elapsed() >= MAX_AGE {
            *answer = unanswered();
        }
        answer.1.clone()
    }

    pub async fn current(&self, subject: &Subject, right: &Right) -> Result<bool, ApiError> {
        Self::ask(&self.for_writes, subject, right).await
    }

    async fn ask(client: &Client, subject: &Subject, right: &Right) -> Result<bool, ApiError> {
        let status = match subject {
            Subject::Client => {
                let review = json!({"spec": {"resourceAttributes": right.attributes()}});
                let reviews = client.objects::<SelfSubjectAccessReview>("");
                reviews.create::<SelfSubjectAccessReview>(&review).await?.status.clone()
            }
            Subject::Other(Person { name, groups }, _) => {
                // The API server adds this group to everyone whom it authenticates itself.
                let groups = Vec::from_iter(groups.iter().map(String::as_str).chain(["system:authenticated"]));
                let review =
                    json!({"spec": {"resourceAttributes": right.attributes(), "user": name, "groups": groups}});
                let reviews = client.objects::<SubjectAccessReview>("");
                reviews.create::<SubjectAccessReview>(&review).await?.status.clone()
            }
        };
        Ok(status.is_some_and(|status| status.allowed))
    }
}
