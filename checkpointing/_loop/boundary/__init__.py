"""What crosses the boundary between a segment and everything before it. Start with `tracker`."""
