"""Denoising, deblurring, inpainting and super-resolution."""
