"""The circuit file format."""
