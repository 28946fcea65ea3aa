"""Paths, file types, byte ranges and lazy arrays over files."""
