"""Keeps each unit on its first arm, in a mapping, SQLite or Redis."""
