"""Layouts in which a file holds an array of many samples."""
