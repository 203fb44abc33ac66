"""Tensor parallelism on cpu and cuda: one worker as several processes, each with a shard of the model.

Only rank 0, the leader, meets the scheduler. It samples, drafts and encodes images, and relays each batch.
"""
