"""Reads benchmark results, which serve as a baseline. They are not a job, and give no tables."""
