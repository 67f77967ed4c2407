//! Writes ranks' chunks as whole lines, for a running job and for `oarlock logs` alike.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use oarlock_store::Chunk;
use oarlock_types::lines::Lines;
use oarlock_types::{ChunkKind, Stream};

use super::screen::{Screen, Voice};

/// An unfinished line that has stood this long is a prompt or a status, not a fragment.
const STANDING: Duration = Duration::from_millis(150);
const BUFFER: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Labels {
    /// Only one rank is shown, or the streams bring their own labels.
    Alone,
    OnTerminal,
    Always,
}

struct Speaker {
    lines: Lines,
    label: Vec<u8>,
    /// When its unfinished line last grew, unless that has been shown since.
    grew: Option<Instant>,
}

pub struct Console {
    /// Standard output and error, or one screen for both.
    screens: Vec<Screen>,
    labels: Labels,
    speakers: BTreeMap<Voice, Speaker>,
    has_footer: bool,
}

fn screen_for(screens: &mut [Screen], stream: Stream) -> &mut Screen {
    &mut screens[(stream as usize).min(screens.len() - 1)]
}

impl Console {
    pub fn new(screens: Vec<Screen>, labels: Labels) -> Self {
        Self { screens, labels, speakers: BTreeMap::new(), has_footer: false }
    }

    pub fn push(&mut self, channel: usize, chunk: &Chunk) -> io::Result<()> {
        if chunk.header.kind == ChunkKind::Done {
            return self.end_job(channel);
        } else if chunk.header.kind == ChunkKind::Remark {
            return self.say(&String::from_utf8_lossy(&chunk.bytes));
        }
        let source = (channel, chunk.header.source);
        let screen = screen_for(&mut self.screens, source.1.stream);
        let labelled =
            self.labels == Labels::Always || (self.labels == Labels::OnTerminal && screen.is_terminal);
        let speaker = self.speakers.entry(source).or_insert_with(|| {
            let label = if labelled { format!("[rank {}] ", source.1.rank).into() } else { Vec::new() };
            Speaker { lines: Lines::default(), label, grew: None }
        });
        match chunk.header.kind {
            ChunkKind::Data => {
                speaker.lines.push(&chunk.bytes, |line| screen.line(source, &speaker.label, line));
                speaker.grew = (!speaker.lines.unfinished().is_empty()).then(Instant::now);
            }
            ChunkKind::Label => speaker.label.clone_from(&chunk.bytes),
            ChunkKind::End | ChunkKind::Done | ChunkKind::Remark => {
                if !speaker.lines.unfinished().is_empty() {
                    screen.unfinished(source, &speaker.label, speaker.lines.unfinished(), true);
                }
                self.speakers.remove(&source);
            }
            ChunkKind::Note => {
                speaker.lines.finish(|line| screen.line(source, &speaker.label, line));
                return self.say(&format!(
                    "rank {}: {}",
                    source.1.rank,
                    String::from_utf8_lossy(&chunk.bytes)
                ));
            }
        }
        if screen.buffer.len() > BUFFER { self.flush() } else { Ok(()) }
    }

    /// One rank's piped standard output stays exactly as it was written.
    fn is_exact(&self) -> bool {
        self.labels == Labels::Alone && self.screens.len() == 2 && !self.screens[0].is_terminal
    }

    /// Ends the line that a job left open, unless it is to stay exact.
    fn end_job(&mut self, channel: usize) -> io::Result<()> {
        let exact = self.is_exact();
        for (index, screen) in self.screens.iter_mut().enumerate() {
            screen.end_line(channel, exact && index == 0);
        }
        self.flush()
    }

    /// Draws these lines below the cursor, in place of the last ones. Any output wipes them.
    pub(crate) fn footer(&mut self, lines: &[String]) -> io::Result<()> {
        self.flush()?;
        self.wipe_footer()?;
        let screen = screen_for(&mut self.screens, Stream::Stderr);
        let size = rustix::termios::tcgetwinsize(&screen.file)?;
        let (rows, columns) =
            if size.ws_row == 0 { (24, 80) } else { (usize::from(size.ws_row), usize::from(size.ws_col)) };
        let lines = &lines[..lines.len().min(rows / 2)];
        if !lines.is_empty() {
            // Scrolls to make room without losing the column, since a progress bar may stand there.
            let mut text = format!("{}\x1b[{}A\x1b7\x1b[?7l", "\x1bD".repeat(lines.len()), lines.len());
            text.extend(lines.iter().map(|line| format!("\r\n{line:.columns$}")));
            screen.file.write_all(format!("{text}\x1b[?7h\x1b8").as_bytes())?;
            self.has_footer = true;
        }
        Ok(())
    }

    fn wipe_footer(&mut self) -> io::Result<()> {
        match std::mem::take(&mut self.has_footer) {
            true => screen_for(&mut self.screens, Stream::Stderr).file.write_all(b"\x1b7\x1bD\r\x1b[J\x1b8"),
            false => Ok(()),
        }
    }

    /// Lines that stay.
    pub(crate) fn print(&mut self, text: &str) -> io::Result<()> {
        let screen = screen_for(&mut self.screens, Stream::Stderr);
        screen.turn_to(None);
        writeln!(screen.buffer, "{text}")?;
        self.flush()
    }

    /// Oarlock's own words. Further lines are indented, so that no name in them can pass for a message.
    pub fn say(&mut self, message: &str) -> io::Result<()> {
        self.print(&format!(
            "oarlock: {}",
            message.replace(|c: char| c.is_control() && c != '\n', " ").replace('\n', "\n  ")
        ))
    }

    /// Shows progress bars, and prompts where another rank's line cannot spoil them.
    pub fn show_unfinished(&mut self) -> io::Result<()> {
        for (source, speaker) in &mut self.speakers {
            let Some(grew) = speaker.grew else { continue };
            let (screen, text) = (screen_for(&mut self.screens, source.1.stream), speaker.lines.unfinished());
            let is_alone = self.labels == Labels::Alone && speaker.label.is_empty();
            let is_prompt = screen.is_terminal && grew.elapsed() > STANDING;
            if !text.is_empty() && (is_alone || is_prompt || memchr::memchr(b'\r', text).is_some()) {
                screen.unfinished(*source, &speaker.label, text, false);
                speaker.grew = None;
            }
        }
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.screens.iter().any(|screen| screen.is_terminal && !screen.buffer.is_empty()) {
            self.wipe_footer()?;
        }
        self.screens.iter_mut().map(Screen::flush).fold(Ok(()), Result::and)
    }

    /// Ends every line that is not to stay exact.
    pub fn finish(&mut self) -> io::Result<()> {
        for (source, mut speaker) in std::mem::take(&mut self.speakers) {
            let screen = screen_for(&mut self.screens, source.1.stream);
            speaker.lines.finish(|line| screen.line(source, &speaker.label, line));
        }
        let exact = self.is_exact();
        self.screens.iter_mut().skip(exact.into()).for_each(|screen| _ = screen.turn_to(None));
        self.flush()
    }
}
