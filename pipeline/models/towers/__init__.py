"""The parts that every family's tower is built from, and the runner that feeds one."""
