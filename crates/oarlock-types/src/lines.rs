//! Puts one stream's fragments back together into lines.

/// A line longer than this is passed on in pieces, so that memory stays bounded.
const LONGEST_LINE: usize = 64 << 20;

#[derive(Default)]
pub struct Lines {
    unfinished: Vec<u8>,
}

impl Lines {
    /// Calls `line` for each line that `bytes` completes, without its newline.
    pub fn push(&mut self, bytes: &[u8], mut line: impl FnMut(&[u8])) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', bytes) {
            if self.unfinished.is_empty() {
                line(&bytes[start..end]);
            } else {
                self.unfinished.extend(&bytes[start..end]);
                self.finish(&mut line);
            }
            start = end + 1;
        }
        self.unfinished.extend(&bytes[start..]);
        if self.unfinished.len() > LONGEST_LINE {
            self.finish(line);
        }
    }

    /// Calls `line` for the last line, if it had no newline.
    pub fn finish(&mut self, mut line: impl FnMut(&[u8])) {
        if !self.unfinished.is_empty() {
            line(&self.unfinished);
            self.unfinished.clear();
        }
    }

    pub fn unfinished(&mut self) -> &mut Vec<u8> {
        &mut self.unfinished
    }
}

/// What a terminal would be left showing of a line that redraws itself with `\r`.
pub fn last_drawn(line: &[u8]) -> &[u8] {
    line.rsplit(|byte| *byte == b'\r').find(|part| !part.is_empty()).unwrap_or_default()
}

/// The end of a program's output, for an error message.
pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.trim_end().lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}
