"""Studies, which compare paradigms: planning the runs and evaluations, pooling their scores, and the report."""
