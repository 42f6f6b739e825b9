"""Graphs, and the builder through which every front end makes them."""

from spmd._graph.builder import GraphBuilder
from spmd._graph.graph import Graph, Node, core_of, front_end_of, value_named

__all__ = ["Graph", "GraphBuilder", "Node", "core_of", "front_end_of", "value_named"]
