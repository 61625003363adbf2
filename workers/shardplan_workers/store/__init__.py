"""Jobs, plans and names, kept in SQLite or Redis."""
