"""Cuts a large run into parts, analyses each, and merges the results."""
