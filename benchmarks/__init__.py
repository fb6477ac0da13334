"""The benchmarks of coarsefine. `python -m benchmarks --help` lists them."""
