//! Durations as users write and read them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Ten years: far enough for any job, near enough that adding it to a clock cannot overflow.
const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

/// Reads seconds (`90`, `0.5`) or text with units (`4h`, `1h 30m`, `2 days`).
pub fn parse(text: &str) -> Result<Duration, String> {
    let with_units = || {
        let span: Span = text.trim().parse().ok()?;
        span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    text.parse()
        .map_or_else(|_| with_units(), |seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| *duration <= LONGEST)
        .ok_or_else(|| {
            format!("{text:?} is not a duration; write seconds, or text such as \"90s\" or \"4h\"")
        })
}

/// At most two units: `0.4s`, `12s`, `3m 5s`, `2h 10m`.
pub fn brief(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{}s", (duration.as_secs_f64() * 10.0).round() / 10.0),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_seconds_and_units() {
        for (text, seconds) in
            [("90", 90.0), ("0.5", 0.5), ("4h", 14400.0), ("1h 30m", 5400.0), ("2d", 172800.0)]
        {
            assert_eq!(parse(text), Ok(Duration::from_secs_f64(seconds)), "{text}");
        }
    }

    #[test]
    fn refuses_what_no_clock_can_wait_for() {
        for text in ["", "soon", "-1", "-4h", "nan", "inf", "1e18", "1 month"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
