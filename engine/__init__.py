"""Turns requests into tokens and text. Knows nothing of wire formats or files."""
