"""Kernels, bases, and the solvers for regression in them."""
