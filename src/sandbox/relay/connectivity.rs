//! Whether a relay's connections move, stall or close.

use std::pin::pin;

use tokio::sync::watch;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ConnectivityMode {
    #[default]
    Open,
    Silent,
    Cut,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct ConnectivityState {
    mode: ConnectivityMode,
    /// The number of cuts so far, so that a connection notices a cut even if the network is restored at once.
    cuts: u64,
    /// How often the connections that were open have been silenced for good.
    silencings: u64,
}

/// The switch that all of a relay's connections obey.
#[derive(Clone, Default)]
pub struct Connectivity(watch::Sender<ConnectivityState>);

impl Connectivity {
    pub fn set(&self, mode: ConnectivityMode) {
        self.0.send_modify(|state| {
            state.mode = mode;
            state.cuts += u64::from(mode == ConnectivityMode::Cut);
        });
    }

    pub fn connections(&self) -> usize {
        self.0.receiver_count()
    }

    pub fn silence_connections(&self) {
        self.0.send_modify(|state| state.silencings += 1);
    }

    /// Polls `connection` while the mode is `Open`, leaves it unpolled while the mode is `Silent`, and drops it at the
    /// first cut.
    pub fn drive<F: Future<Output = ()>>(&self, connection: F) -> impl Future<Output = ()> + use<F> {
        let mut changes = self.0.subscribe();
        let initial = *changes.borrow();
        async move {
            let mut connection = pin!(connection);
            loop {
                let state = *changes.borrow_and_update();
                if initial.mode == ConnectivityMode::Cut || state.cuts != initial.cuts {
                    return;
                }
                let may_move = state.mode == ConnectivityMode::Open && state.silencings == initial.silencings;
                tokio::select! {
                    biased;
                    changed = changes.changed() => if changed.is_err() { return },
                    () = &mut connection, if may_move => return,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_silent_connection_resumes_when_the_network_is_restored() {
        let connectivity = Connectivity::default();
        connectivity.set(ConnectivityMode::Silent);
        let mut connection = pin!(connectivity.drive(ready(())));
        assert!(connection.as_mut().now_or_never().is_none());
        connectivity.set(ConnectivityMode::Open);
        assert!(connection.now_or_never().is_some());
    }

    #[test]
    fn a_cut_closes_a_connection_however_soon_the_network_is_restored() {
        let connectivity = Connectivity::default();
        let before = connectivity.drive(pending());
        connectivity.set(ConnectivityMode::Cut);
        let during = connectivity.drive(pending());
        connectivity.set(ConnectivityMode::Open);
        let after = connectivity.drive(pending());
        assert!(before.now_or_never().is_some());
        assert!(during.now_or_never().is_some());
        assert!(after.now_or_never().is_none());
    }
}
