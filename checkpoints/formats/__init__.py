"""Other projects' files: Fast-WAM's checkpoints and statistics, and Wan2.2's weights."""
