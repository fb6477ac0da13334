"""The benchmarks that run on two ranks."""
