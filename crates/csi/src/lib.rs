//! Calls to CSI drivers.
