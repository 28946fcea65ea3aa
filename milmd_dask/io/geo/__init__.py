"""Georeferencing: grids, coordinate reference systems and regridding."""
