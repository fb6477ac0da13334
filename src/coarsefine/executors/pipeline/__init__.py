"""Layer-parallel training. A model's stages are called parts here, since a plan has stages too."""
