"""SQL tables, their queries, and artifact storage."""
