"""The kernel null Foley-Sammon transform."""
