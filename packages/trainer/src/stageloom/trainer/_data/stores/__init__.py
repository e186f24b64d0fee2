"""Tokenised documents on disk, and the cache that holds them."""
