//! One terminal or pipe, on which the lines of several streams take turns.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::BorrowedFd;

use oarlock_types::Source;
use oarlock_types::lines::last_drawn;

/// A longer unfinished line may have wrapped, and cannot be erased.
const ERASABLE: usize = 60;

/// A stream, and the number of the agent or the job that it comes from.
pub(super) type Voice = (usize, Source);

/// The unfinished line that the cursor stands in.
struct Open {
    source: Voice,
    /// How much of it has been written.
    shown: usize,
    /// It will be written again, so it may be wiped to make room.
    erasable: bool,
    is_labelled: bool,
}

pub struct Screen {
    pub(super) file: File,
    pub(super) is_terminal: bool,
    pub(super) buffer: Vec<u8>,
    open: Option<Open>,
    wants_label: bool,
}

impl Screen {
    pub fn new(fd: &BorrowedFd<'_>) -> io::Result<Self> {
        let file = File::from(fd.try_clone_to_owned()?);
        Ok(Self { is_terminal: file.is_terminal(), file, buffer: Vec::new(), open: None, wants_label: true })
    }

    /// Makes room for a line of `source`, and returns how much of that line is there already.
    pub(super) fn turn_to(&mut self, source: Option<Voice>) -> usize {
        match self.open.take() {
            Some(open) if Some(open.source) == source => return open.shown,
            Some(open) if open.erasable && self.is_terminal => self.buffer.extend(b"\r\x1b[K"),
            Some(_) => self.buffer.push(b'\n'),
            None => {}
        }
        self.wants_label = true;
        0
    }

    /// A redraw starts over at the left edge, so it gets the label again.
    fn put(&mut self, label: &[u8], text: &[u8]) {
        if label.is_empty() {
            return self.buffer.extend_from_slice(text);
        }
        let mut rest = text;
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(memchr::memchr(b'\r', rest).map_or(rest.len(), |at| at + 1));
            if self.wants_label && piece != b"\r" {
                self.buffer.extend_from_slice(label);
            }
            self.buffer.extend_from_slice(piece);
            self.wants_label = piece.ends_with(b"\r");
        }
    }

    pub(super) fn line(&mut self, source: Voice, label: &[u8], line: &[u8]) {
        let shown = self.turn_to(Some(source));
        match line {
            [] => self.buffer.extend_from_slice(label),
            _ => self.put(label, &line[shown..]),
        }
        self.buffer.push(b'\n');
    }

    pub(super) fn unfinished(&mut self, source: Voice, label: &[u8], text: &mut Vec<u8>, is_last: bool) {
        let shown = self.turn_to(Some(source));
        self.put(label, &text[shown..]);
        // A bar would grow without end. Its last drawing is enough to write it again.
        let drawn = last_drawn(text).len() + text.iter().rev().take_while(|byte| **byte == b'\r').count();
        text.drain(..text.len().saturating_sub(drawn + 1));
        let erasable = !is_last && (text.len() < ERASABLE || text.contains(&b'\r'));
        self.open = Some(Open { source, shown: text.len(), erasable, is_labelled: !label.is_empty() });
    }

    /// Ends the line that `channel` has left open. An `exact` one that has no label gets no newline.
    pub(super) fn end_line(&mut self, channel: usize, exact: bool) {
        match self.open.as_ref().filter(|open| open.source.0 == channel) {
            Some(open) if exact && !open.is_labelled => self.open = None,
            Some(_) => _ = self.turn_to(None),
            None => {}
        }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let written = self.file.write_all(&self.buffer);
        self.buffer.clear();
        written
    }
}
