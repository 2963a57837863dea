"""What runs inside the job, or launches it. Nothing here imports an analysis library."""
