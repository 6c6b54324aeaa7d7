"""What the tests drive Hibernal with. Only `leftovers` and `Actor.sandbox` look behind its interfaces."""
