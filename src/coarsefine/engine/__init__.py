"""The one training loop and its parts. It emits events and knows nothing of the terminal."""
