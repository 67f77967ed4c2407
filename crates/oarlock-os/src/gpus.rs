//! Which NVIDIA GPUs this process may use, found without starting CUDA.

use oarlock_types::NodeSpec;

pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// The devices that a value of `CUDA_VISIBLE_DEVICES` grants. As for CUDA, the list ends at the
/// first entry that is neither an index nor a UUID, so `-1` grants none.
pub fn listed(visible: &str) -> Vec<String> {
    let valid =
        |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
    visible.split(',').map(str::trim).take_while(valid).map(String::from).collect()
}

/// The granted devices, as entries for `CUDA_VISIBLE_DEVICES`.
pub fn granted(visible: Option<&str>) -> Vec<String> {
    visible.map_or_else(|| (0..installed()).map(|index| index.to_string()).collect(), listed)
}

/// By this process's own variable.
pub fn granted_here() -> Vec<String> {
    granted(std::env::var(VISIBLE).ok().as_deref())
}

/// A node's part of the machine's, if its driver has divided them.
pub fn granted_to(spec: &NodeSpec) -> Vec<String> {
    granted(spec.devices.clone().or(spec.job.variable(VISIBLE)).as_deref())
}

fn installed() -> usize {
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("nvidia")?.parse::<u32>().ok())
        .count()
}

/// The machine may have GPUs that `granted` cannot count: AMD's, or any under WSL.
pub fn has_uncounted() -> bool {
    ["/dev/kfd", "/dev/dxg"].iter().any(|device| std::path::Path::new(device).exists())
}

/// The models of this machine's GPUs, each once.
pub fn models() -> Vec<String> {
    let cards = std::fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let model = |card: std::fs::DirEntry| {
        let about = std::fs::read_to_string(card.path().join("information")).ok()?;
        about.lines().find_map(|line| Some(line.strip_prefix("Model:")?.trim().to_owned()))
    };
    cards.filter_map(model).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
