"""Timings of every public function, method and command against a peer. Run with ``make bench``."""
