//! What to probe in each library, and what its events mean.
