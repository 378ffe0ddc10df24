//! Settings and layout files to model values.
//!
//! Each syntax is read into one tree that remembers positions, so every mistake is reported in the same way.

mod binding;
mod budget;
mod copies;
mod document;
mod entry;
mod files;
mod folder;
mod foreign;
mod inline;
mod last_good;
mod layout_folder;
mod manifest;
mod pasted;
mod printable;
mod render;
mod settings;
mod settings_folder;
mod settings_schema;
mod suggest;
mod toml_syntax;
mod tree;
mod unit_name;
mod unread;
mod yaml_syntax;

pub use binding::parse_binding;
pub use document::Document;
pub use files::read_document;
pub use folder::first_few;
pub use inline::parse_inline;
pub use last_good::LastGood;
pub use layout_folder::{EmptyFiles, hash_folder, load_layouts, load_layouts_with};
pub use render::{Format, render};
pub use settings::DroppedUnit;
pub use settings_folder::{LoadedSettings, load_settings, read_settings};
pub use suggest::{closest, unknown_layout};
pub use unit_name::{client_unit, with_type};
pub use unread::{Unread, unread_findings};
