"""The package's one exception."""


class CheckpointError(RuntimeError):
    """The loop cannot give what the plain loop gives. The message names the cause and remedy."""
