"""Speed as ratios from one run: `python -m benchmarks [--device cuda] [topic ...]`."""
