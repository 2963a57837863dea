"""The jobs that commlens runs itself, for `bench`, `replay` and `doctor`."""
