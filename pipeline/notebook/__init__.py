"""The interactive API: data that is already in memory, a session that stays loaded, and results to look at."""
