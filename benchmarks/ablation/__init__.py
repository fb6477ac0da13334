"""Schedules written out by hand, which differ in one thing and take the same time."""
