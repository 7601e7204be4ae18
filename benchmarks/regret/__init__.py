"""Measures the default policy on simulated traffic. docs/adaptive.md has the results."""
