//! The Model Context Protocol, as a translation to Hibernal's API.
