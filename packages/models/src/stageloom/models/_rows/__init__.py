"""Rows that hold several documents, or that context ranks share: their masks, their attention, and the probes."""
