"""The public functions: they check their arguments, describe a loop, and start the engine."""
