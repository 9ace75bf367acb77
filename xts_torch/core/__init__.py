"""Batches, random streams, fills, regions and errors. Nothing here needs a model."""
