"""The errors that distampi raises. Each message names the cause and the repair."""


class DistampiError(Exception):
    """The base of all of distampi's own errors."""


class SettingsError(DistampiError, ValueError):
    """A setting or an argument is unknown, out of range, or does not go with another."""


class ProblemError(DistampiError, ValueError):
    """The user's simulator, or another function of theirs, returned something unusable."""


class LogError(DistampiError, ValueError):
    """Logged transitions are incomplete or ambiguous, or changed while they were in use."""


class TooLargeError(DistampiError, MemoryError):
    """The job would not fit in memory or on disk."""


class DivergenceError(DistampiError, RuntimeError):
    """Q left the range that the rewards allow, or a fit could not be solved."""


class StorageError(DistampiError, OSError):
    """A stored run or solution is missing, damaged, in use, or belongs to something else."""


class AccuracyWarning(UserWarning):
    """A run's own check failed. Its answer is the best policy that it found."""


class ClusterError(DistampiError, RuntimeError):
    """The Ray cluster cannot be reached, or cannot do the work."""
