"""What a model relies on, and why its answers changed on new data."""
