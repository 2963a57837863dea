"""What a page shows beyond the report: each rank, and single steps."""
