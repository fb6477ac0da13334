"""Layer-parallel training. The model is cut into pipeline stages, which are not a plan's stages."""
