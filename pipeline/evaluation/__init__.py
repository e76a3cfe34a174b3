"""Closed-loop evaluation: choosing the episodes, playing them, and storing their results."""
