//! The engine's thread.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use blockdraft_runtime::{Engine, Prepared, Scheduler};

use crate::relay::Relay;
use crate::state::State;

/// Counting pages takes longer the fuller the cache is, so it is not done in every step.
const LOAD_INTERVAL: Duration = Duration::from_millis(100);

/// The replies that one request asks for.
pub(crate) type Submission = Vec<(Prepared, Relay)>;

/// Runs whatever arrives, until None does.
pub(crate) fn run(engine: &mut Engine, inbox: Receiver<Option<Submission>>, state: &State) {
    let (mut scheduler, mut counted) = (Scheduler::new(engine), Instant::now());
    loop {
        if scheduler.is_idle() || counted.elapsed() > LOAD_INTERVAL {
            state.metrics.record_load(scheduler.load());
            counted = Instant::now();
        }
        let awaited = scheduler.is_idle().then(|| inbox.recv().ok().flatten());
        for submission in awaited.into_iter().chain(inbox.try_iter()) {
            let Some(replies) = submission else { return };
            for (request, relay) in replies {
                // The client hears of a refusal when the relay is dropped.
                scheduler
                    .submit(request, relay)
                    .unwrap_or_else(|error| (state.settings.on_error)(&error));
            }
        }
        match scheduler.turn() {
            Ok(steps) => state.metrics.record_pass(&steps),
            Err(error) => (state.settings.on_error)(&error),
        }
    }
}
