"""Target detectors."""
