"""Every option, declared once. Nothing here imports torch, so `--help` is quick."""
