"""The `Classifier`, and the results that it gives."""
