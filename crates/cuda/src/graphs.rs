//! Runs lists of launches: directly the first time, and as a graph once one comes again.

use std::sync::Arc;

use bytemuck::cast_slice;

use crate::device::Device;
use crate::launch::{Graph, Launch, capture, replay, start};
use crate::{Cuda, CudaError};

/// Lists that are remembered. A step has a few for each width, and two more for each layer that is lent.
const MOST_LISTS: usize = 2048;
/// A graph gives way to another only after this many runs without a use. Building one costs more than
/// launching its list, so lists that take turns must not keep evicting each other.
const STALE_RUNS: u64 = 64;

/// The most of the card's memory that a graph takes for each launch. It fell with CUDA 12.4 (driver 550).
fn bytes_per_launch(driver_version: i32) -> usize {
    if driver_version < 12_040 { 64 << 10 } else { 4 << 10 }
}

struct List {
    launches: Vec<Launch>,
    graph: Option<Graph>,
    last_run: u64,
    /// The first run in which to try to build its graph.
    next_try: u64,
}

pub(crate) struct Graphs {
    device: Arc<Device>,
    /// The most recently run is last.
    lists: Vec<List>,
    runs: u64,
    pub(crate) replays: u64,
}

impl Graphs {
    pub(crate) fn new(device: &Arc<Device>) -> Graphs {
        Graphs { device: device.clone(), lists: Vec::new(), runs: 0, replays: 0 }
    }

    /// Starts `launches`, which must have ended before it is dropped.
    pub(crate) fn start(&mut self, launches: &[Launch]) -> Result<(), CudaError> {
        self.device.bind()?;
        self.runs += 1;
        let same =
            |list: &List| cast_slice::<_, u8>(&list.launches) == cast_slice::<_, u8>(launches);
        let mut list = match self.lists.iter().rposition(same) {
            Some(index) => self.lists.remove(index),
            None => List {
                launches: launches.to_vec(),
                graph: None,
                last_run: 0,
                next_try: self.runs + 1,
            },
        };
        let all = |device| launches.iter().try_for_each(|launch| start(device, launch, true));
        if list.graph.is_none() && self.runs >= list.next_try && self.make_room(launches.len()) {
            // The driver may have no memory for it. Any other fault shows again in the plain launches.
            list.graph = capture(&self.device, || all(&self.device)).ok();
            list.next_try = self.runs + STALE_RUNS;
        }
        let started = match &list.graph {
            Some(graph) => replay(&self.device, graph),
            None => all(&self.device),
        };
        self.replays += u64::from(list.graph.is_some());
        if self.lists.len() == MOST_LISTS {
            self.lists.remove(0);
        }
        self.lists.push(List { last_run: self.runs, ..list });
        started
    }

    /// Drops stale graphs, oldest first, and returns whether one of `launches` launches then fits.
    fn make_room(&mut self, launches: usize) -> bool {
        let most = Cuda::GRAPH_BYTES / bytes_per_launch(self.device.driver_version);
        let built = Vec::from_iter(self.lists.iter_mut().filter(|list| list.graph.is_some()));
        let mut wanted = launches + built.iter().map(|list| list.launches.len()).sum::<usize>();
        for list in built {
            if wanted > most && self.runs - list.last_run > STALE_RUNS {
                wanted -= list.launches.len();
                list.graph = None;
            }
        }
        wanted <= most
    }
}

impl Drop for Graphs {
    fn drop(&mut self) {
        let _ = self.device.bind();
        self.lists.clear();
    }
}
