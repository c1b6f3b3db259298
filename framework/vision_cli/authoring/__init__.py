"""Tools for people who write plugins."""
