"""The MIL-MD objective, and the branch and bound that maximizes it."""
