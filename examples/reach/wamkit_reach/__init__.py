"""A loss term, a source format and a benchmark for wamkit, in a package of their own."""
