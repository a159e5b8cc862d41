"""Choosing the settings that were left out, and building the basis that they describe."""
