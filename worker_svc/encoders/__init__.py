"""Embedders and rerankers: one pass over a whole input, with no KV cache to keep and no decode."""
