"""Simulates a job's steps with one thing changed, to say what fixing that thing would gain."""
