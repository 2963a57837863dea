"""What ran and how fast, and how two runs differ."""
