"""The `coarsefine` command."""
