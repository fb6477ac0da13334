"""Training data: where it comes from, what its targets mean, and how batches are drawn."""
