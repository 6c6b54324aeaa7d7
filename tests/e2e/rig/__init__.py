"""What the tests drive Hibernal with."""
