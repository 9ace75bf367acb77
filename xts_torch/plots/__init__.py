"""Matplotlib figures. They are returned, and touch pyplot only when their `show()` is called."""
