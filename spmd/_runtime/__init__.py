"""Runs ops and plans on every rank's shards in one process, for any array library."""
