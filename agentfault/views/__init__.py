"""HTML and figures: data in, view out."""
