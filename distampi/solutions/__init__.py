"""The result of a run, and reading one back from its files."""
