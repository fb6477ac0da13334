"""Measuring a model and its data before training, so that a method can make a plan."""
