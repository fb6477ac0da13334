"""The name that runs/ still imports from here."""

from coarsefine.tasks.pictures import previews

__all__ = ["previews"]
