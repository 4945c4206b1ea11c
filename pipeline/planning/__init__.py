"""A job resolved against its model and its cluster."""
