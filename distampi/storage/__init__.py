"""Solutions and checkpoints on disk or in an object store."""
