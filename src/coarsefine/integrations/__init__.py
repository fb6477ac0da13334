"""Coarse-to-fine training inside a hand-written loop or Lightning."""
