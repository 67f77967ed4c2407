//! Thins out a progress bar's redraws before they are stored. All other bytes pass unchanged.
//!
//! A redraw is text that a `\r` goes on to overwrite. After a run of them, one is kept each
//! second, and so is the last.

use std::time::{Duration, Instant};

/// Binary data holds `\r` too, but never this many in a row with only text between.
const RUN: u32 = 8;
const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_REDRAW: usize = 4096;
/// How tqdm leaves a nested bar, to come back to it with a newline.
const CURSOR_UP: &[u8] = b"\x1b[A";

#[derive(Default)]
pub(super) struct Redraws {
    run: u32,
    /// The text since the last `\r` or newline.
    current: Vec<u8>,
    /// Held back: the last whole redraw, which stands unless `current` overwrites it.
    previous: Vec<u8>,
    kept_at: Option<Instant>,
}

impl Redraws {
    /// Appends what is to be stored now to `out`.
    pub(super) fn push(&mut self, bytes: &[u8], now: Instant, out: &mut Vec<u8>) {
        let mut rest = bytes;
        while !rest.is_empty() {
            // Outside a run only `\r` matters, which keeps plain output fast.
            let end =
                if self.run == 0 { memchr::memchr(b'\r', rest) } else { memchr::memchr2(b'\r', b'\n', rest) };
            let piece;
            (piece, rest) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
            if self.run < RUN {
                out.extend_from_slice(piece);
            }
            if self.run > 0 {
                self.current.extend_from_slice(piece);
            }
            match end.and(piece.last()) {
                _ if self.current.len() > LONGEST_REDRAW => self.finish(out),
                Some(b'\r') => self.overwritten(now, out),
                Some(_) if !self.current[..self.current.len() - 1].ends_with(CURSOR_UP) => self.finish(out),
                _ => {}
            }
        }
    }

    fn overwritten(&mut self, now: Instant, out: &mut Vec<u8>) {
        let is_text = |text: &str| !text.contains(|c: char| c.is_control() && !"\r\n\t\x08\x1b".contains(c));
        if !str::from_utf8(&self.current).is_ok_and(is_text) {
            return self.finish(out);
        }
        if self.run < RUN {
            self.run += 1;
            self.kept_at = Some(now);
        } else if self.kept_at.is_none_or(|at| now >= at + INTERVAL) {
            self.kept_at = Some(now);
            self.previous.clear();
            out.extend_from_slice(&self.current);
        } else if self.current.len() > 1 {
            std::mem::swap(&mut self.previous, &mut self.current);
        }
        self.current.clear();
    }

    /// Ends the run, and passes on what was held back.
    pub(super) fn finish(&mut self, out: &mut Vec<u8>) {
        if self.run >= RUN {
            out.extend(self.previous.iter().chain(&self.current));
        }
        self.run = 0;
        self.previous.clear();
        self.current.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(bytes: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
        let (mut redraws, mut out, mut rest, now) = (Redraws::default(), Vec::new(), bytes, Instant::now());
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rng.usize(1..=rest.len().min(300)));
            redraws.push(piece, now, &mut out);
        }
        redraws.finish(&mut out);
        out
    }

    #[test]
    fn binary_data_and_windows_lines_pass_unchanged() {
        let mut rng = fastrand::Rng::with_seed(1);
        let random: Vec<_> = (0..2_000_000).map(|_| rng.u8(..)).collect();
        for bytes in [random, b"line\r\n".repeat(1000), b"\0\r".repeat(1000)] {
            assert!(stored(&bytes, &mut rng) == bytes);
        }
    }

    #[test]
    fn a_bar_shrinks_and_keeps_its_last_state() {
        let mut rng = fastrand::Rng::with_seed(2);
        for shape in ["\rstep {}", "step {}\r", "\n\rstep {}\x1b[A"] {
            let bar: String = (0..5000).map(|step| shape.replace("{}", &step.to_string())).collect();
            let out =
                String::from_utf8(stored(format!("before\n{bar}\nafter\n").as_bytes(), &mut rng)).unwrap();
            assert!(out.len() < 300 && out.contains("step 4999"), "{out:?}");
            assert!(out.starts_with("before\n") && out.ends_with("\nafter\n"), "{out:?}");
        }
    }
}
