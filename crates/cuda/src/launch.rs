//! Starts launches: one by one, as a graph, or timed.

use std::ptr::null_mut;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{result, sys};

use crate::CudaError;
use crate::device::Device;
use crate::error::Attempt;

type Result<T> = std::result::Result<T, CudaError>;

/// Everything that a launch depends on. Lengths and positions are not here but in device memory, so
/// one step's list equals the next one's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Launch {
    pub(crate) function: usize,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    /// 1 if it must not start until everything before it has ended.
    pub(crate) is_fenced: u32,
    pub(crate) args: [u64; 34],
}

pub(crate) struct Graph(sys::CUgraphExec);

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

pub(crate) fn start(device: &Device, launch: &Launch, overlaps: bool) -> Result<()> {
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
        sharedMemBytes: launch.shared_bytes,
        hStream: device.stream,
        attrs: &mut attribute,
        numAttrs: u32::from(overlaps && launch.is_fenced == 0 && device.card.overlaps_launches),
    };
    let function = std::ptr::with_exposed_provenance_mut(launch.function);
    let mut args = [launch.args.as_ptr().cast_mut().cast()];
    // SAFETY: the queue checked that the kernel takes one struct of this size, which the driver
    // copies. The operation that queued it sized the memory that it names, and memory that has been
    // dropped since is freed only after the queue has run.
    unsafe { sys::cuLaunchKernelEx(&config, function, args.as_mut_ptr(), null_mut()) }
        .to("launch a kernel")
}

pub(crate) fn capture(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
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

pub(crate) fn replay(device: &Device, graph: &Graph) -> Result<()> {
    // SAFETY: the graph holds the very launches that were just queued, so `start`'s reasons apply.
    unsafe { result::graph::launch(graph.0, device.stream) }.to("replay a graph")
}

/// Runs `launches` to their end without overlap, and returns the time of each.
pub(crate) fn time_each(device: &Device, launches: &[Launch]) -> Result<Vec<Duration>> {
    device.bind()?;
    let create = |_| {
        result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).map(Event).to("create an event")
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
