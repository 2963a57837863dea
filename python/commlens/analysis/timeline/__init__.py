"""Matching, clocks, steps, waits and blocking, decided once for every analysis."""
