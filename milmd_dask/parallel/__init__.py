"""Execution of array functions inline, on threads or on a Dask cluster. It contains no numerics."""
