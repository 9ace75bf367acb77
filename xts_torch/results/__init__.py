"""Score tables and what follows from them: statistics, leaderboards, storage and the report.

Nothing here runs a model.
"""
