"""The random numbers that the default hands a simulator: common, and quasi-random."""
