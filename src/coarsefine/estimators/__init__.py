"""Estimators: which batches and losses make up the gradient of a step."""
