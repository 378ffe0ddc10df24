//! Settings and layout files to model values.
//!
//! Each syntax is read into one tree that remembers positions, so every mistake is reported in the same way.

mod document;
mod entry;
mod files;
mod foreign;
mod inline;
mod layout_folder;
mod manifest;
mod pasted;
mod render;
mod settings;
mod suggest;
mod toml_syntax;
mod tree;
mod unit_name;
mod yaml_syntax;

pub use document::Document;
pub use files::read_document;
pub use inline::parse_inline;
pub use layout_folder::{EmptyFiles, hash_folder, load_layouts, load_layouts_with};
pub use render::{Format, render};
pub use settings::{load_settings, salvage_settings};
pub use suggest::unknown_layout;
pub use unit_name::client_unit;
