//! A view that fills the terminal: a heading, and a table that scrolls under its first row.

use std::io;

use console::{Key, Term, style, truncate_str};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;

/// The terminal, taken over for a live view. The drop leaves the last frame standing, and the terminal as it was.
pub struct Screen {
    term: Term,
    /// A key that is being waited for keeps the terminal raw.
    modes: Termios,
    keys: mpsc::Receiver<Key>,
    resized: Signal,
    ends: [Signal; 2],
    heading: Vec<String>,
    rows: Vec<String>,
    /// The first row that is shown.
    top: usize,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let (modes, resized) = (tcgetattr(io::stdout())?, signal(SignalKind::window_change())?);
        let ends = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        let (pressed, keys) = mpsc::channel(16);
        // It reads no key after the last, so that none is taken from the shell.
        std::thread::Builder::new().spawn(move || {
            while let Ok(key) = Term::stdout().read_key_raw()
                && !matches!(key, Key::Char('q' | 'Q') | Key::CtrlC | Key::Escape)
                && pressed.blocking_send(key).is_ok()
            {}
        })?;
        let term = Term::buffered_stdout();
        term.clear_screen()?;
        term.hide_cursor()?;
        Ok(Self { term, modes, keys, resized, ends, heading: Vec::new(), rows: Vec::new(), top: 0 })
    }

    pub fn set(&mut self, heading: &str, table: &str) {
        let mut rows = table.lines().map(str::to_owned);
        self.heading = heading.lines().map(str::to_owned).chain(rows.next()).collect();
        self.rows = rows.collect();
    }

    /// Draws and follows the keys until `next` is ready. `None` if the user has left, or the terminal has gone.
    pub async fn show_until<T>(&mut self, next: impl Future<Output = T>) -> Option<T> {
        let mut next = std::pin::pin!(next);
        loop {
            let page = self.draw().ok()?;
            let [interrupt, terminate] = &mut self.ends;
            tokio::select! {
                value = &mut next => return Some(value),
                _ = interrupt.recv() => return None,
                _ = terminate.recv() => return None,
                _ = self.resized.recv() => {}
                key = self.keys.recv() => self.top = match key? {
                    Key::ArrowUp | Key::Char('k') => self.top.saturating_sub(1),
                    Key::ArrowDown | Key::Char('j') => self.top + 1,
                    Key::PageUp => self.top.saturating_sub(page),
                    Key::PageDown | Key::Char(' ') => self.top + page,
                    Key::Home => 0,
                    Key::End => self.rows.len(),
                    _ => self.top,
                },
            }
        }
    }

    /// Draws one frame, and gives the number of rows that fit.
    fn draw(&mut self) -> io::Result<usize> {
        let (height, width) = self.term.size();
        let page = usize::from(height).saturating_sub(self.heading.len() + 1).max(1);
        self.top = self.top.min(self.rows.len().saturating_sub(page));
        let shown = &self.rows[self.top..self.rows.len().min(self.top + page)];
        let footer = match self.rows.len() {
            all if all > page => format!("Rows {}-{} of {all}; arrows scroll, q quits", self.top + 1, self.top + page),
            _ => "q quits".to_owned(),
        };
        let footer = style(footer).dim().to_string();
        for (at, line) in self.heading.iter().chain(shown).chain([&footer]).take(height.into()).enumerate() {
            self.term.move_cursor_to(0, at)?;
            if std::ptr::eq(line, &footer) {
                self.term.clear_to_end_of_screen()?;
            }
            self.term.clear_line()?;
            self.term.write_str(&truncate_str(line, width.into(), ""))?;
        }
        self.term.flush().map(|()| page)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no mending.
        let _ = self.term.clear_line().and(self.term.show_cursor()).and(self.term.flush());
        let _ = tcsetattr(io::stdout(), OptionalActions::Now, &self.modes);
    }
}
