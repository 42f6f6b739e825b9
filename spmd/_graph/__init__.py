"""Graphs and plans, over the core's."""
