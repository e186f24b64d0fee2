"""What only stageloom's other packages need. They are pinned to this version, so nothing here is a promise."""

from stageloom.core._distributed import join_store
from stageloom.core._documents import (
    MAX_FILE_ITEMS,
    check_version,
    compose_yaml,
    document,
    json_mistake,
    parse_json,
    yaml_value,
)
from stageloom.core._first_order import refuse_create_graph
from stageloom.core._garbage import collector_paused
from stageloom.core._host import available_host_memory, cgroups, cpu_quota, host_memory, oom_kills, read_value
from stageloom.core._names import choose, naming, show, spelling, suggestion
from stageloom.core._products import is_experts
from stageloom.core._recipe import Recipe
from stageloom.core._selection import backend_states, choose_backend
from stageloom.core._step import running
from stageloom.core._tables import SEPARATORS, Table
from stageloom.core._text import SAVE_AS_UTF8, PathLike, decode, read_text, reading, write_text
from stageloom.core._threads import one_thread

__all__ = [
    "MAX_FILE_ITEMS",
    "SAVE_AS_UTF8",
    "SEPARATORS",
    "PathLike",
    "Recipe",
    "Table",
    "available_host_memory",
    "backend_states",
    "cgroups",
    "check_version",
    "choose",
    "choose_backend",
    "collector_paused",
    "compose_yaml",
    "cpu_quota",
    "decode",
    "document",
    "host_memory",
    "is_experts",
    "join_store",
    "json_mistake",
    "naming",
    "one_thread",
    "oom_kills",
    "parse_json",
    "read_text",
    "read_value",
    "reading",
    "refuse_create_graph",
    "running",
    "show",
    "spelling",
    "suggestion",
    "write_text",
    "yaml_value",
]
