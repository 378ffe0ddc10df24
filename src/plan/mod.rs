//! From what is observed and what is wanted to steps. Pure: no I/O.
