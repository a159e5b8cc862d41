"""The sections of everything.py. Each takes the smaller number of samples, and a folder."""
