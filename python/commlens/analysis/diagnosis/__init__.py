"""Why a job hung or went wrong. docs/hangs.md gives the rules."""
