"""Plumbing that every layer shares: errors, validation, files, devices and layouts."""

__all__: list[str] = []
