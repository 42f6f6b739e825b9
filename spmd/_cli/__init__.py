"""The `spmd` command."""
