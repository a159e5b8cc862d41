"""Blocks of samples, and the files that hold them."""
