"""From runs to traces, outcome classes and tables. Needs neither torch nor Inspect."""
