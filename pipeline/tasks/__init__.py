"""What a task asks of each row: its settings, its prompt, how it is answered, and its output columns."""
