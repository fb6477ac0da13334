"""The training loop and its parts. It emits events and prints nothing."""
