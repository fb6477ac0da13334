"""The layout in which a table lists the files and their targets."""
