"""Queues work as chains of Slurm jobs, and keeps those jobs going."""
