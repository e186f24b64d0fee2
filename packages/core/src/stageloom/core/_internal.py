"""What only stageloom's other packages need. They are pinned to this version, so nothing here is a promise."""

from stageloom.core._distributed import join_store
from stageloom.core._first_order import refuse_create_graph
from stageloom.core._selection import backend_states, choose_backend
from stageloom.core._step import running

__all__ = ["backend_states", "choose_backend", "join_store", "refuse_create_graph", "running"]
