"""Detection scores from pixels, and peaks and ROC curves from scores."""
