//! Amounts of memory and CPU, as Kubernetes writes them.

const UNITS: [(&str, f64); 19] = [
    ("", 1.0),
    ("m", 1e-3),
    ("k", 1e3),
    ("K", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("KB", 1e3),
    ("MB", 1e6),
    ("GB", 1e9),
    ("TB", 1e12),
    ("Ki", 1024.0),
    ("Mi", 1_048_576.0),
    ("Gi", 1_073_741_824.0),
    ("Ti", 1_099_511_627_776.0),
    ("KiB", 1024.0),
    ("MiB", 1_048_576.0),
    ("GiB", 1_073_741_824.0),
    ("TiB", 1_099_511_627_776.0),
];

/// `2`, `500m` or `8Gi`.
pub fn parse(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = UNITS.iter().find(|(unit, _)| *unit == &text.trim()[number.len()..]);
    let amount = unit.and_then(|(_, factor)| Some(number.trim().parse::<f64>().ok()? * factor));
    amount
        .filter(|amount| (0.0..1e18).contains(amount))
        .ok_or_else(|| format!("{text:?} is not an amount such as 2, \"500m\" or \"8Gi\""))
}

/// `512 B`, `1.5 GiB`.
pub fn brief(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}
