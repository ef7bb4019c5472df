//! Watching on a standby.
//!
//! A standby's controllers run, but are told nothing, and so decide nothing. When the replica begins to lead, each watch
//! lists again. Only a list is a consistent read: a watch comes from an API server's cache, which may lack a halt that the
//! last leader has acknowledged. So a controller knows as much as after a restart.

use futures::Stream;
use tokio_util::sync::CancellationToken;

use super::cache::Cache;
use super::client::ApiError;
use super::object::Object;
use super::watch::{Change, Watch};

/// Whether this replica leads. That never ends, since a leader that loses its Lease exits.
#[derive(Clone, Default)]
pub struct Leadership(CancellationToken);

impl Leadership {
    pub fn begin(&self) {
        self.0.cancel();
    }

    pub fn has_begun(&self) -> bool {
        self.0.is_cancelled()
    }

    pub async fn until_begun(&self) {
        self.0.cancelled().await;
    }
}

pub enum Seen<T> {
    /// A change from before the watch has caught up. No decision may rest on it.
    Early(Change<T>),
    /// The first of these is a list.
    Current(Change<T>),
}

impl<T> Clone for Seen<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Early(change) => Self::Early(change.clone()),
            Self::Current(change) => Self::Current(change.clone()),
        }
    }
}

impl<T> Seen<T> {
    pub fn is_current(&self) -> bool {
        matches!(self, Self::Current(_))
    }

    pub fn into_change(self) -> Change<T> {
        let (Self::Early(change) | Self::Current(change)) = self;
        change
    }

    pub fn map(self, edit: impl FnOnce(Change<T>) -> Change<T>) -> Self {
        match self {
            Self::Early(change) => Self::Early(edit(change)),
            Self::Current(change) => Self::Current(edit(change)),
        }
    }

    pub fn current(self) -> Option<Change<T>> {
        if let Self::Current(change) = self { Some(change) } else { None }
    }
}

pub struct StandbyWatch<T> {
    watch: Watch,
    leadership: Leadership,
    is_current: bool,
    /// `None` unless the objects are to be handed over without a new list.
    kept: Option<Cache<T>>,
}

impl<T: Object> StandbyWatch<T> {
    pub fn new(mut watch: Watch, leadership: &Leadership) -> Self {
        let is_current = leadership.has_begun();
        if !is_current {
            watch.interrupt_on(leadership.0.clone());
        }
        Self { watch, leadership: leadership.clone(), is_current, kept: None }
    }

    /// Hands over what the standby has seen in place of a new list. That suits a long list that no gate reads.
    pub fn keeping_its_objects(self) -> Self {
        Self { kept: Some(Cache::default()), ..self }
    }

    /// See [`Watch::into_stream`].
    pub fn into_stream(self) -> impl Stream<Item = Result<Seen<T>, ApiError>> {
        futures::stream::unfold(self, async |mut watch| Some((watch.next().await, watch)))
    }

    /// See [`Watch::run`].
    pub async fn run<F: Future<Output = ()>>(self, deliver: impl FnMut(Result<Seen<T>, ApiError>) -> F) {
        self.watch.retries().run(self.into_stream(), deliver).await;
    }

    async fn next(&mut self) -> Result<Seen<T>, ApiError> {
        loop {
            if !self.is_current && self.leadership.has_begun() {
                self.is_current = true;
                self.watch.interrupt_on(CancellationToken::new());
                match self.kept.take().filter(Cache::is_synced) {
                    Some(kept) => return Ok(Seen::Current(kept.into_list())),
                    None => self.watch.list_again(),
                }
            }
            match self.watch.try_next().await? {
                Some(change) if self.is_current => return Ok(Seen::Current(change)),
                Some(change) => {
                    self.kept.iter_mut().for_each(|kept| drop(kept.apply(change.clone())));
                    return Ok(Seen::Early(change));
                }
                None => {}
            }
        }
    }
}
