//! Watching on a standby, so that it need not read everything when it takes over.
//!
//! A standby's controllers run, but are told nothing, and so decide nothing. Each watch keeps its objects here instead.
//! When the replica begins to lead, the watch catches up, and then hands them over as its first list. So a controller
//! knows all that the last leader could have acknowledged, just as after a restart.

use futures::Stream;
use tokio_util::sync::CancellationToken;

use super::cache::Cache;
use super::client::ApiError;
use super::object::Object;
use super::watch::{Change, Watch};

/// Up to this many objects, listing them again is the quicker way to catch up. A trial takes a second however many
/// there are.
const MAX_LISTED_AGAIN: usize = 1000;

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
    phase: Phase,
    held: Cache<T>,
    held_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    StandingBy,
    CatchingUp,
    Current,
}

impl<T: Object> StandbyWatch<T> {
    pub fn new(mut watch: Watch, leadership: &Leadership) -> Self {
        let phase = if leadership.has_begun() { Phase::Current } else { Phase::StandingBy };
        if phase == Phase::StandingBy {
            watch.interrupt_on(leadership.0.clone());
        }
        Self { watch, leadership: leadership.clone(), phase, held: Cache::default(), held_bytes: 0 }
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
            if self.phase == Phase::StandingBy && self.leadership.has_begun() {
                self.catch_up();
            } else if self.phase == Phase::CatchingUp && !self.watch.is_on_trial() {
                self.phase = Phase::Current;
                return Ok(Seen::Current(std::mem::take(&mut self.held).into_list()));
            }
            match self.watch.try_next().await? {
                Some(change) if self.phase == Phase::Current => return Ok(Seen::Current(change)),
                Some(change) => return self.hold(change),
                None => {}
            }
        }
    }

    fn catch_up(&mut self) {
        self.watch.interrupt_on(CancellationToken::new());
        if self.held.objects().len() <= MAX_LISTED_AGAIN {
            (self.phase, self.held) = (Phase::Current, Cache::default());
            self.watch.list_again();
        } else {
            self.phase = Phase::CatchingUp;
            self.watch.begin_trial();
        }
    }

    fn hold(&mut self, change: Change<T>) -> Result<Seen<T>, ApiError> {
        for delta in self.held.apply(change.clone()) {
            let [old, new] = [delta.old, delta.new].map(|object| object.map_or(0, |it| it.estimated_bytes()));
            self.held_bytes = (self.held_bytes + new).saturating_sub(old);
        }
        if self.held_bytes > self.watch.max_list_bytes() {
            Err(ApiError::ListTooLarge)
        } else {
            Ok(Seen::Early(change))
        }
    }
}
