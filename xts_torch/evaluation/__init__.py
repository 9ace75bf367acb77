"""Explain and score a dataset: `compare`, its loop, and the audit."""
