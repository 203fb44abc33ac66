"""Every check of the CUDA worker. parts.py lists them, and targets.py judges the speeds."""
