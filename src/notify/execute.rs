//! Posting to a sink. No error quotes its URL, its token or its reply.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use reqwest::header::CONTENT_TYPE;
use tracing::warn;

use super::controller::{Input, Job, NotifyController, Route};
use super::message::Message;
use crate::runtime::client::{Client, log_failure};
use crate::runtime::config::{Config, Sink};
use crate::runtime::controller::Executor;
use crate::runtime::endpoint::EndpointClients;
use crate::runtime::metrics::Metrics;
use crate::runtime::object::Object;

/// The metric's label for a sink that the config lacks. Anyone may write any name into a calendar.
const UNDEFINED: &str = "(undefined)";

#[derive(Clone)]
pub struct NotifyExecutor(Arc<Shared>);

struct Shared {
    client: Client,
    metrics: Arc<Metrics>,
    /// The names of the config's sinks.
    sink_names: Vec<String>,
    sinks: EndpointClients,
}

impl Executor<NotifyController> for NotifyExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        let shared = self.0.clone();
        match job {
            Job::Send(route, sink, message) => Some(shared.deliver(route, sink, message).boxed()),
            Job::Store(reconcile_key, seen, status) => Some(Box::pin(async move {
                let result = shared.client.collection_of(&*seen).replace_status(&*seen, &status).await;
                log_failure(&result, "store a release's notifications", &seen.key());
                Input::Stored(reconcile_key, result)
            })),
            Job::CountLost(Route { sink, release }, count) => {
                warn!(sink, %release, count, "notifications are lost");
                let label = if shared.sink_names.contains(&sink) { sink.as_str() } else { UNDEFINED };
                shared.metrics.background.notifications_lost.with_label_values(&[label]).inc_by(count.into());
                None
            }
        }
    }
}

impl NotifyExecutor {
    pub fn new(client: Client, config: &Config, metrics: Arc<Metrics>) -> Self {
        let (names, background) = (|| config.notifications.sink_names(), &metrics.background);
        for sink in names() {
            ["success", "error"]
                .iter()
                .for_each(|result| background.notifications.with_label_values(&[sink, result]).reset());
        }
        names().chain([UNDEFINED]).for_each(|sink| background.notifications_lost.with_label_values(&[sink]).reset());
        let sinks = EndpointClients::new("sink", client.clone(), config.namespace.0.clone());
        let sink_names = names().map(str::to_owned).collect();
        Self(Arc::new(Shared { client, metrics, sink_names, sinks }))
    }
}

impl Shared {
    async fn deliver(self: Arc<Self>, route: Route, sink: Box<Sink>, message: Message) -> Input {
        let result = self.send(&route, &sink, &message).await;
        let labels = [route.sink.as_str(), if result.is_ok() { "success" } else { "error" }];
        self.metrics.background.notifications.with_label_values(&labels).inc();
        if let Err(error) = &result {
            warn!(sink = route.sink, release = %route.release, error, "cannot notify; trying again");
        }
        Input::Sent(route, message.id, result)
    }

    async fn send(&self, route: &Route, sink: &Sink, message: &Message) -> Result<(), String> {
        let request = self.sinks.post(&route.sink, &sink.endpoint, &[]).await?;
        let request = request.header(CONTENT_TYPE, message.content_type).header("idempotency-key", &message.id);
        match request.body(message.body.to_string()).send().await {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) => Err(format!("the sink answered {}", reply.status())),
            Err(error) => Err(self.sinks.explain(&error)),
        }
    }
}
