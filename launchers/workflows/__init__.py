"""The work behind each command. These functions are also the Python interface."""
