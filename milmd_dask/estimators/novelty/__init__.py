"""The KNFST novelty detector."""
