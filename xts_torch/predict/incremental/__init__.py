"""Recompute only what an edit changes, in a network that is local in time until a global pooling.

`recording` notes the tensor operations of one pass, `lowering` turns them into a `graph`, `windows`
works out which steps of each layer an edit can reach, and the `engine` computes only those.
"""
