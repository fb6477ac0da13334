"""Executors: where a step runs. On one device, data-parallel, or in a pipeline."""
