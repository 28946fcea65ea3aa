"""In-memory data types: bags, pixel arrays, data frames and example datasets."""
