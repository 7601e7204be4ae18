"""Keeps the model of `contextual` up to date: a bounded sample of rows, exact totals, and refits."""
