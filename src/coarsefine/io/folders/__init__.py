"""Layouts in which each file is one sample."""
