"""Why a job hung or went wrong. docs/reference/check.md gives the rules."""
