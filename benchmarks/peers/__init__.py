"""Races against other people's programs. None of them is part of the project."""
