"""Metrics, logs and the admin endpoints, all fed by the records of the core."""
