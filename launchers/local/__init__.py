"""Runs work in processes on this machine."""
