"""Grids and levels, and resampling, filtering and cropping samples on them."""
