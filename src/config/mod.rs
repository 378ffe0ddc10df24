//! Settings and layout files, read into model values.
