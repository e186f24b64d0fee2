"""Records with images, for a model that reads them.

`encoder.py` finds a record's images, has `decoding.py` read them and `processor.py` lay them out, and writes both
to a `store.py`. `split.py` adds them to microbatches.
"""
