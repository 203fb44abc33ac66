"""`steeple keys`."""
