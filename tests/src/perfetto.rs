//! The real Perfetto.
