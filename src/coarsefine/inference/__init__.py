"""Using a finished run: predicting and evaluating."""
