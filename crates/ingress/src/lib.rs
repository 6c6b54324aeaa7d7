//! The gateway that routes requests to actors and wakes them.
