"""Wavelengths, spectral resampling, decoding of stored values, and scale comparison."""
