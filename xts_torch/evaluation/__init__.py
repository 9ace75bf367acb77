"""The questions that users ask: `compare`, `assess`, `audit`, `diagnose` and `explain`."""
