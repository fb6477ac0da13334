"""The Lightning callback. It needs the extra `lightning`."""

from coarsefine.integrations.lightning import CoarseToFine

__all__ = ["CoarseToFine"]
