"""What the targets mean, and each task's preprocessing, loss and metrics."""
