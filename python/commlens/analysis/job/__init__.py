"""What goes beyond one world's last steps: a job's worlds, its attempts and its history."""
