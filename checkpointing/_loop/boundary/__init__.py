"""What crosses the boundary between a segment's graph and everything before it."""
