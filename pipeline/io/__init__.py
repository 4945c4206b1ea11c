"""Storage, and the tables and keys that go into it."""
