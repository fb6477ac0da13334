"""Time to the same quality, measured side by side."""
