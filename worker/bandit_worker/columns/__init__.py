"""Compiled building blocks for working on many rows at once."""
