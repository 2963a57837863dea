"""The one form that a run has between its readers and its analyses."""
