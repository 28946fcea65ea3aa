"""Postprocessing of score maps: peaks, objects, library matches, and clusters of unknown pixels."""
