"""HomeBench. Its data states no licence, so none of it is in this package."""
