//! Profiles, layouts, GPU state and outcomes: plain data, with no I/O.

mod address;
mod fault;
mod hardware;
mod job;
mod layout;
mod plan;
mod process;
mod profile_name;
mod request;
mod selftest;
mod settings;
mod status;
mod text;

pub use address::*;
pub use fault::*;
pub use hardware::*;
pub use job::*;
pub use layout::*;
pub use plan::*;
pub use process::*;
pub use profile_name::*;
pub use request::*;
pub use selftest::*;
pub use settings::*;
pub use status::*;
pub(crate) use text::{digest, join};

/// The most GPUs that one host, or one list of devices, may have.
pub const MAX_GPUS: usize = 256;

/// The largest layout file, in bytes.
pub const MAX_DOCUMENT_BYTES: usize = 1 << 20;

/// Text that is not the value it should be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    pub text: String,
    /// What was expected, with an example or a suggestion.
    pub expected: String,
}

impl ParseError {
    pub fn new(text: &str, expected: impl Into<String>) -> Self {
        Self { text: text.to_owned(), expected: expected.into() }
    }
}

/// Stores a type as its `Display` text and reads it back with `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
use serde_as_text;

/// Declares an enum whose values are fixed words in files, JSON and D-Bus.
macro_rules! word_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::ParseError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Self::Err::new(text, format!("one of {}", [$($word),+].join(", ")))),
                }
            }
        }

        $crate::model::serde_as_text!($name);
    };
}
use word_enum;
