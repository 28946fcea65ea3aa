"""The package's Zarr stores, and the locking, staging and overwrite policy of all outputs."""
