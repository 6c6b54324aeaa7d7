"""The cases of scripts/bench-large. Each step is timed once, and its result is checked."""
