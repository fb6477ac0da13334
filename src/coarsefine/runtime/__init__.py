"""What a run needs of its process: devices, ranks, seeds, time and files."""
