"""The callback, the data module and the classifier. The names import from `xts_torch`."""
