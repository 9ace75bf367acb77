"""Run a model fast on edited series, by recomputing only what an edit changes.

That works for a network that is local in time until a global pooling. `recording` notes the tensor
operations of one pass, `lowering` turns them into a `graph`, and `incremental` computes only the
steps of each layer that an edit can reach. `edited_outputs` chooses between that and whole passes.
"""
