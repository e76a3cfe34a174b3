"""A study: its runs and evaluations, their scores, and the report."""
