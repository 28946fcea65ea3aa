"""Learning signatures and later detector stages from bags of pixels."""
