//! One worker's actors, prepared sandboxes, spares and logs.
