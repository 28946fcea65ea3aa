"""Tables with one row per sample."""
