"""Evaluation of score maps and class maps against labels, and cross-validation of bags."""
