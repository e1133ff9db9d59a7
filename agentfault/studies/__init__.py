"""Designs, study files, the format on disk and `Results`. Needs neither torch nor Inspect."""
