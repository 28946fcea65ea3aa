"""Readers for cubes and label rasters in every supported file format and array type."""
