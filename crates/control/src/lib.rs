//! The API server: actor lifecycle, placement and golden builds.
