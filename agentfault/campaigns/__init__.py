"""Planning, running and searching over many runs."""
