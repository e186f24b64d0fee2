"""From a file to microbatches.

`prepare.py` runs these in turn: `files` reads records, `records` recognises them, `tokens` renders and encodes them,
and `stores` keeps the result. `encoding.py` shares that work among `workers.py`, once `room.py` has found that it fits.
`dividing.py` and `holding_out.py` divide a store into splits, whose examples `rows.py` lays out. `mixing.py` joins
several sources' splits, less their `overlap.py`, and `batches.py` orders them for training, in `turns.py`.
`batching.py` divides a step into microbatches, which `flat.py` or `split.py` builds.
`datasets.py` takes a torch Dataset in place of files.
"""
