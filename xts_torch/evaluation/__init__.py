"""The questions that users ask: `compare`, `assess`, `audit` and `explain`."""
