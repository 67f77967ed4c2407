use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A Linux signal, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal(pub i32);

const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

impl Signal {
    pub const HUP: Self = Self(1);
    pub const INT: Self = Self(2);
    pub const QUIT: Self = Self(3);
    const ILL: Self = Self(4);
    pub const ABRT: Self = Self(6);
    const BUS: Self = Self(7);
    const FPE: Self = Self(8);
    pub const KILL: Self = Self(9);
    /// Warns of a preemption.
    pub const USR1: Self = Self(10);
    pub const SEGV: Self = Self(11);
    /// Has a steward cancel its job.
    pub const USR2: Self = Self(12);
    pub const TERM: Self = Self(15);
    const CHLD: Self = Self(17);
    pub const CONT: Self = Self(18);
    const STOP: Self = Self(19);

    /// The signals that stop a job unless the user names others.
    pub const STOPPING: [Self; 4] = [Self::TERM, Self::INT, Self::HUP, Self::QUIT];

    /// All that a job listens for. The warning is one of those that stop it, if the user has named it so.
    pub fn with_warning(stopping: &[Self]) -> Vec<Self> {
        stopping.iter().copied().filter(|each| *each != Self::USR1).chain([Self::USR1]).collect()
    }

    pub fn can_be_handled(self) -> bool {
        ![Self::KILL, Self::STOP, Self::ILL, Self::BUS, Self::FPE, Self::SEGV, Self::CHLD].contains(&self)
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (1..).zip(NAMES).find(|(number, _)| *number == self.0) {
            Some((_, name)) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (1..)
            .zip(NAMES)
            .find(|(_, name)| text.trim().strip_prefix("SIG") == Some(name))
            .map(|(number, _)| Self(number))
            .ok_or_else(|| format!("{text:?} is not a signal's name, such as SIGTERM"))
    }
}
