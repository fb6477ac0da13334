"""Moving samples between grids, and keeping the results."""
