"""What a rank was doing in a stretch of time."""
