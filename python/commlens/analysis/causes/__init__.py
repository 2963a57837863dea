"""Says what a rank was doing in a span of time, from its stack samples, ranges and phases."""
