"""Datasets. The rest of the package reads any of them through `source.Source`."""
