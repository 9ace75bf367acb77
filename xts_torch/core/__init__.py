"""Batches, random streams, baselines and errors. Nothing here needs a model."""
