//! The limits that bound the memory of parsed layouts. They hold for one file, and for `layouts.d` as a whole.

use super::tree::{Mistake, Position};

/// What a limit counts. Each alias counts as a copy.
#[derive(Debug, Clone, Copy)]
pub enum Counted {
    Values,
    TextBytes,
    /// A layout without entries counts as one.
    Entries,
    /// The GPUs of all `devices` lists. A range names many with one value.
    ListedGpus,
    BrokenLayouts,
}

impl Counted {
    fn limit(self) -> (usize, &'static str) {
        match self {
            Self::Values => (250_000, "values"),
            Self::TextBytes => (2 << 20, "bytes of text"),
            Self::Entries => (15_000, "entries"),
            Self::ListedGpus => (100_000, "listed GPUs"),
            Self::BrokenLayouts => (1000, "layouts with a mistake"),
        }
    }
}

/// How much has been read so far.
#[derive(Debug, Clone, Copy, Default)]
pub struct Budget([usize; 5]);

impl Budget {
    pub fn spent(&self, what: Counted) -> usize {
        self.0[what as usize]
    }

    pub fn spend(&mut self, what: Counted, count: usize, at: Position) -> Result<(), Mistake> {
        self.0[what as usize] += count;
        match what.limit() {
            (limit, _) if self.spent(what) <= limit => Ok(()),
            (limit, unit) => Err(at.mistake(format!(
                "too large: more than {limit} {unit} in one file or in all of layouts.d, with each alias counted as \
                 a copy; keep fewer layouts there"
            ))),
        }
    }

    /// Spends values and their text.
    pub fn grow(&mut self, values: usize, bytes: usize, at: Position) -> Result<(), Mistake> {
        self.spend(Counted::Values, values, at)?;
        self.spend(Counted::TextBytes, bytes, at)
    }
}
