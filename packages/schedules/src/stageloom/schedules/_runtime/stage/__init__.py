"""One stage's work: the forward, recomputation and the split backward."""
