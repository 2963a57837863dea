"""The record format, for the job and the readers alike. Needs NumPy and msgspec alone."""
