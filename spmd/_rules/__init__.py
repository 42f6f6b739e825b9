"""Writing, showing and checking rules."""
