//! What NVML says of each rank's GPUs. A machine without it has no such readings.

use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use oarlock_os::{gpus, off_loop};
use oarlock_types::NodeSpec;

use super::Reading;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

#[derive(Clone, Copy, Default)]
struct Figures {
    share: Option<f64>,
    bytes: Option<f64>,
    joules: Option<f64>,
}

pub(super) struct Gpus {
    /// Each local rank's, as `CUDA_VISIBLE_DEVICES` names them.
    devices: Vec<Vec<String>>,
    /// The counters run from the driver's start.
    first_joules: Vec<Option<f64>>,
}

impl Gpus {
    pub(super) fn new(spec: &NodeSpec) -> Self {
        let granted = gpus::granted_to(spec);
        let ranks = spec.job.ranks_per_node as usize;
        // PyTorch's ranks take the device of their local rank, and others divide them evenly.
        let each = if spec.job.torch().is_some() && ranks > 1 { 1 } else { (granted.len() / ranks).max(1) };
        let devices: Vec<_> = granted.chunks(each).cycle().take(ranks).map(<[_]>::to_vec).collect();
        Self { first_joules: vec![None; devices.len()], devices }
    }

    /// By local rank.
    pub(super) async fn read(&mut self) -> Vec<Reading> {
        if self.devices.is_empty() {
            return Vec::new();
        }
        let devices = self.devices.clone();
        let figures = off_loop(move || devices.iter().map(|own| of_rank(own)).collect::<Vec<_>>()).await;
        let mut readings = Vec::new();
        for ((local, Figures { share, bytes, joules }), first) in
            (0..).zip(figures).zip(&mut self.first_joules)
        {
            let used = joules.map(|joules| joules - *first.get_or_insert(joules));
            let named = [("gpu_share", share), ("gpu_memory_bytes", bytes), ("gpu_joules", used)];
            readings.extend(named.into_iter().filter_map(|(name, value)| Some((local, name, value?))));
        }
        readings
    }
}

fn of_rank(devices: &[String]) -> Figures {
    let each: Vec<_> = devices.iter().map(|name| of_device(name).unwrap_or_default()).collect();
    let sum = |figure: fn(&Figures) -> Option<f64>| each.iter().map(figure).sum::<Option<f64>>();
    Figures {
        share: sum(|gpu| gpu.share).map(|shares| shares / each.len() as f64),
        bytes: sum(|gpu| gpu.bytes),
        joules: sum(|gpu| gpu.joules),
    }
}

fn of_device(name: &str) -> Option<Figures> {
    let nvml = NVML.as_ref()?;
    let gpu =
        name.parse().map_or_else(|_| nvml.device_by_uuid(name), |index| nvml.device_by_index(index)).ok()?;
    Some(Figures {
        share: gpu.utilization_rates().ok().map(|rates| f64::from(rates.gpu) / 100.0),
        bytes: gpu.memory_info().ok().map(|memory| memory.used as f64),
        joules: gpu.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1e3),
    })
}
