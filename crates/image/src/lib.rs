//! Pulls, imports, verifies and unpacks OCI images.
