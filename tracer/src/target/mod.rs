//! A live process and its files.
