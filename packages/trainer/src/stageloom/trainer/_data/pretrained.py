"""Moved."""

from stageloom.trainer._data.tokens.pretrained import PretrainedTokenizer, open_pretrained

__all__ = ["PretrainedTokenizer", "open_pretrained"]
