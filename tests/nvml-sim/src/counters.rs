//! GPM: samples of the performance counters, and the rates between two.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::abi::{Handle, Pointer};
use crate::machine::code::{self, Code};
use crate::machine::{Call, Failure, Load};
use crate::session::client;

/// nvml.h asks for more than this between two samples. What a shorter time gives is not said, so here it is no number.
const SHORTEST_WINDOW: Duration = Duration::from_millis(100);

/// The buffers that have been allocated. A sample's handle is its position, counted from 1.
static BUFFERS: Mutex<Vec<Option<(Instant, Load)>>> = Mutex::new(Vec::new());

fn buffers() -> MutexGuard<'static, Vec<Option<(Instant, Load)>>> {
    BUFFERS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn buffer<T>(sample: usize, with: impl FnOnce(&mut Option<(Instant, Load)>) -> T) -> Result<T, Code> {
    buffers().get_mut(sample.wrapping_sub(1)).map(with).ok_or(code::INVALID_ARGUMENT)
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Metric {
    id: u32,
    code: Code,
    value: f64,
    names: [usize; 3],
}

/// The start of `nvmlGpmMetricsGet_t`. The first header's list is this long, and later ones are longer.
#[repr(C)]
#[derive(Clone, Copy)]
struct Query {
    version: u32,
    count: u32,
    samples: [usize; 2],
    metrics: [Metric; 98],
}

fn take(device: Handle, instance: Option<u32>, sample: usize) -> Result<(), Failure> {
    let slot = device.slot()?;
    client()?.pass(Call::Sample, Some(slot))?;
    client()?.read_users(slot, |machine| {
        let gpu = machine.gpu(slot)?;
        instance.map(|id| gpu.instance(id)).transpose()?;
        if !machine.can_sample(gpu, instance) {
            return Err(code::NOT_SUPPORTED);
        }
        buffer(sample, |it| *it = Some((Instant::now(), machine.load(gpu, instance))))
    })
}

export! {
    fn nvmlGpmQueryDeviceSupport(device: Handle, version_and_answer: Pointer<[u32; 2]>) {
        client()?.read(|machine| match version_and_answer.get()? {
            _ if machine.host.branch() < 520 => Err(code::FUNCTION_NOT_FOUND),
            [1, _] => version_and_answer.put([1, machine.has_counters(machine.gpu(device.slot()?)?).into()]),
            _ => Err(code::INVALID_ARGUMENT),
        })
    }

    fn nvmlGpmSampleAlloc(sample: Pointer<usize>) {
        let mut buffers = buffers();
        buffers.push(None);
        sample.put(buffers.len())
    }

    fn nvmlGpmSampleFree(sample: usize) {
        buffer(sample, |it| *it = None)
    }

    fn nvmlGpmSampleGet(device: Handle, sample: usize) {
        take(device, None, sample)
    }

    fn nvmlGpmMigSampleGet(device: Handle, instance: u32, sample: usize) {
        take(device, Some(instance), sample)
    }

    fn nvmlGpmMetricsGet(pointer: Pointer<Query>) {
        let mut query = pointer.get()?;
        let [first, second] = query.samples.map(|sample| buffer(sample, |it| *it).ok().flatten());
        let ((began, _), (ended, load)) = first.zip(second).filter(|_| query.version == 1).ok_or(code::INVALID_ARGUMENT)?;
        for metric in query.metrics.iter_mut().take(query.count as usize) {
            (metric.code, metric.value) = match metric.id {
                _ if ended.saturating_duration_since(began) <= SHORTEST_WINDOW => (code::SUCCESS, f64::NAN),
                2 => (code::SUCCESS, load.sm.into()),
                5 => (code::SUCCESS, load.tensor.into()),
                10 => (code::SUCCESS, load.bandwidth.into()),
                _ => (code::NOT_SUPPORTED, 0.0),
            };
        }
        pointer.put(query)
    }
}
