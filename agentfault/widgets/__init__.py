"""Controls for notebooks. This is the only package that uses ipywidgets."""
