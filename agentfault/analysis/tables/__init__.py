"""The tables of a study. Each is a tidy DataFrame, with an n and a 95% interval for every estimate."""
