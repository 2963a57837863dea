"""Finds the steps of a job, and says how their length changes over the run."""
