//! Runs lists of launches: directly the first time, and as a graph once one comes again.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, cast_slice};
use cudarc::driver::{result, sys};

use crate::CudaError;
use crate::device::Device;
use crate::error::Attempt;

type Result<T> = std::result::Result<T, CudaError>;

/// Lists that are remembered. A step has a few for each width.
const MOST_GRAPHS: usize = 256;

/// Everything that a launch depends on. Lengths and positions are not here but in device memory, so
/// one step's list equals the next one's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Launch {
    pub(crate) function: usize,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: usize,
    pub(crate) args: [u64; 24],
}

struct Graph(sys::CUgraphExec);

// SAFETY: a graph belongs to the device's context, which is bound before each use.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. A failure only leaks.
        let _ = unsafe { result::graph::exec_destroy(self.0) };
    }
}

struct Event(sys::CUevent);

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. A failure only leaks.
        let _ = unsafe { result::event::destroy(self.0) };
    }
}

pub(crate) struct Graphs {
    device: Arc<Device>,
    /// The most recently used is last.
    seen: Vec<(Vec<Launch>, Option<Graph>)>,
    pub(crate) replays: u64,
}

impl Graphs {
    pub(crate) fn new(device: &Arc<Device>) -> Graphs {
        Graphs { device: device.clone(), seen: Vec::new(), replays: 0 }
    }

    /// Runs `launches` to their end.
    pub(crate) fn run(&mut self, launches: &[Launch]) -> Result<()> {
        self.device.bind()?;
        let all = || launches.iter().try_for_each(|launch| start(&self.device, launch, true));
        let same = |(known, _): &(Vec<Launch>, _)| {
            cast_slice::<_, u8>(known) == cast_slice::<_, u8>(launches)
        };
        let started = match self.seen.iter().rposition(same) {
            None => {
                if self.seen.len() == MOST_GRAPHS {
                    self.seen.remove(0);
                }
                self.seen.push((launches.to_vec(), None));
                all()
            }
            Some(index) => {
                self.seen[index..].rotate_left(1);
                let graph = match &mut self.seen.last_mut().expect("it was just found").1 {
                    Some(graph) => graph,
                    empty => empty.insert(capture(&self.device, all)?),
                };
                self.replays += 1;
                replay(&self.device, graph)
            }
        };
        started.and(self.device.synchronize())
    }

    /// Runs `launches` to their end without overlap, and returns the time of each.
    pub(crate) fn time_each(&self, launches: &[Launch]) -> Result<Vec<Duration>> {
        let device = &*self.device;
        device.bind()?;
        let create = |_| {
            result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)
                .map(Event)
                .to("create an event")
        };
        let events = (0..=launches.len()).map(create).collect::<Result<Vec<_>>>()?;
        let record = |event: &Event| {
            let external = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
            // SAFETY: the events outlive the graph that records them.
            unsafe { sys::cuEventRecordWithFlags(event.0, device.stream, external) }
                .to("record an event")
        };
        // In a graph, no launch waits for the host.
        let graph = capture(device, || {
            record(&events[0])?;
            let mut pairs = launches.iter().zip(&events[1..]);
            pairs.try_for_each(|(launch, event)| {
                start(device, launch, false).and_then(|()| record(event))
            })
        })?;
        replay(device, &graph).and(device.synchronize())?;
        let between = |pair: &[Event]| {
            // SAFETY: both events have been recorded.
            let ms = unsafe { result::event::elapsed(pair[0].0, pair[1].0) }.to("read a time")?;
            Ok(Duration::from_secs_f32(ms.max(0.0) / 1e3))
        };
        events.windows(2).map(between).collect()
    }
}

impl Drop for Graphs {
    fn drop(&mut self) {
        let _ = self.device.bind();
        self.seen.clear();
    }
}

fn start(device: &Device, launch: &Launch, overlaps: bool) -> Result<()> {
    // SAFETY: zeros are a valid attribute.
    let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
    attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
    let config = sys::CUlaunchConfig {
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.block[0],
        blockDimY: launch.block[1],
        blockDimZ: launch.block[2],
        sharedMemBytes: launch.shared_bytes as u32,
        hStream: device.stream,
        attrs: &mut attribute,
        numAttrs: u32::from(overlaps && device.card.overlaps_launches),
    };
    let function = std::ptr::with_exposed_provenance_mut(launch.function);
    let mut args = [launch.args.as_ptr().cast_mut().cast()];
    // SAFETY: the queue checked that the kernel takes one struct of this size, which the driver
    // copies. The operation that queued it sized the memory that it names, and memory that has been
    // dropped since is freed only after the queue has run.
    unsafe { sys::cuLaunchKernelEx(&config, function, args.as_mut_ptr(), null_mut()) }
        .to("launch a kernel")
}

fn capture(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the capture ends whatever `work` does, and the template is used before it is destroyed.
    unsafe {
        result::stream::begin_capture(device.stream, mode).to("begin a graph")?;
        let (worked, template) = (work(), result::stream::end_capture(device.stream));
        let mut graph = null_mut();
        let built = template.to("end a graph").and_then(|template| {
            let built =
                sys::cuGraphInstantiateWithFlags(&mut graph, template, 0).to("build a graph");
            let _ = result::graph::destroy(template);
            built.map(|()| Graph(graph))
        });
        worked.and(built)
    }
}

fn replay(device: &Device, graph: &Graph) -> Result<()> {
    // SAFETY: the graph holds the very launches that were just queued, so `start`'s reasons apply.
    unsafe { result::graph::launch(graph.0, device.stream) }.to("replay a graph")
}
