"""A job's settings, and how they are read."""
