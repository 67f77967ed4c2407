//! Metrics on their way from a rank to its agent, and in the store. `docs/store.md` has the format.

use serde::{Deserialize, Serialize};

/// The names of what agents measure begin with this.
pub const SYSTEM_PREFIX: &str = "system/";

/// One call of `log`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Logged<Name> {
    pub attempt: u32,
    pub rank: u32,
    pub micros: i64,
    /// Each has its name, its step, and its value as bits, since JSON has no NaN.
    pub numbers: Vec<(Name, u64, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub step: u64,
    /// Since the Unix epoch, by the node's clock.
    pub micros: i64,
    pub value: f64,
}

impl Point {
    const SIZE: usize = 24;

    /// The bytes of a chunk that holds points of one metric.
    pub fn encode(name: &str, points: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(2 + name.len() + points.len() * Self::SIZE);
        bytes.extend((name.len() as u16).to_le_bytes());
        bytes.extend(name.as_bytes());
        for Self { step, micros, value } in points {
            bytes.extend([step.to_le_bytes(), micros.to_le_bytes(), value.to_le_bytes()].as_flattened());
        }
        bytes
    }

    /// `None` if the bytes are no such chunk.
    pub fn decode(bytes: &[u8]) -> Option<(&str, impl Iterator<Item = Self>)> {
        let (len, rest) = bytes.split_first_chunk()?;
        let (name, points) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
        let words = Some(points).filter(|points| points.len() % Self::SIZE == 0)?.as_chunks::<8>().0;
        let points = words.as_chunks::<3>().0.iter().map(|[step, micros, value]| Self {
            step: u64::from_le_bytes(*step),
            micros: i64::from_le_bytes(*micros),
            value: f64::from_le_bytes(*value),
        });
        Some((str::from_utf8(name).ok()?, points))
    }
}

/// In JSON, one that is not finite is the text `NaN`, `inf` or `-inf`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number(pub f64);

impl Serialize for Number {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_finite() { serializer.serialize_f64(self.0) } else { serializer.collect_str(&self.0) }
    }
}
