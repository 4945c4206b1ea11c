"""Ways to try a job without running it: `peek` and `compare`."""
