"""The errors that the benchmark shows without a traceback."""


class WorkloadError(ValueError):
    """A workload cannot be built. The message gives the cause and the fix."""
