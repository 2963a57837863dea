"""The time in which a world has no work, which is neither a slowdown nor a hang."""
