"""The papers' own figures, and what a study may claim beside them. Needs neither torch nor Inspect."""
