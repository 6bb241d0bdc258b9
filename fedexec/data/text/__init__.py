"""Text: tokenising it, and making rows of it."""
