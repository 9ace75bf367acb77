"""Plumbing that every layer shares. It knows no model and no batch."""
