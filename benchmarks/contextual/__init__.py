"""Closed loops in which the best arm depends on the context. docs/contextual.md has the results."""
