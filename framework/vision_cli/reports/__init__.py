"""Runs as comparisons, plots and pages."""
