"""What a config's rotary scaling means for the length of a sequence."""

from typing import Any

#: These stretch the positions by their factor. Other kinds come with max_position_embeddings raised already.
_STRETCHING = ("yarn", "linear", "dynamic")


def context_of(sizes: Any) -> int:
    """The positions that a model takes. Model cards advise adding a scaling and leaving the rest alone."""
    stated, scaling = int(sizes.max_position_embeddings), _scaling(sizes)
    if scaling.get("rope_type") not in _STRETCHING:
        return stated
    return max(stated, int((scaling.get("factor") or 1) * (scaling.get("original_max_position_embeddings") or stated)))


def fixed_length(sizes: Any) -> int | None:
    """For kinds whose frequencies depend on a sequence's length: up to which they are the same."""
    scaling = _scaling(sizes)
    lengths = {"dynamic": sizes.max_position_embeddings, "longrope": scaling.get("original_max_position_embeddings")}
    return lengths.get(scaling.get("rope_type", ""))


def _scaling(sizes: Any) -> dict[str, Any]:
    rope: dict[str, Any] = getattr(sizes, "rope_parameters", None) or {}
    scaling: dict[str, Any] = rope.get("full_attention") or rope
    return scaling
