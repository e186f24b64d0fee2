"""Collectives, shards and the launcher's environment, for every layer above."""
