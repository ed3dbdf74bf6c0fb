"""Every call into what PyTorch and CPython keep private. Each has a test of its own."""
