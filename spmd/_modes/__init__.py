"""The two ways to run a function written with `spmd.ops`: on shards, or into a graph."""
