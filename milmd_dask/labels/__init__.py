"""Conversion of labels on a scene, or in a table, to bags and class samples."""
