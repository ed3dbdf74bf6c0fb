"""Checks a replay against the forward pass, by sketches of values and signatures of graphs."""
