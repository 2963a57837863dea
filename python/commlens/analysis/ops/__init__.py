"""Matches ops across ranks, aligns their clocks, and splits each into wait and transfer."""
