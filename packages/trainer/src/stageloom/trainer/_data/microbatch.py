"""What every block and loss is given."""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

#: The label of a position that has nothing to predict.
IGNORED = -100


class Microbatch(TypedDict):
    """One flat row of all its documents, or else a row for each, padded on the right to the longest."""

    input_ids: "Tensor"
    #: The token that follows each input. IGNORED on prompts, on padding, and where it is another document's.
    labels: "Tensor"
    #: Only when some row holds several documents. It restarts at 0 with each and with the padding, and an answer's
    #: goes on from its shared prompt's.
    position_ids: NotRequired["Tensor"]
    # The rest is on the host, so that reading it never waits for the device.
    #: For each row, how many inputs each of its documents has.
    lengths: tuple[tuple[int, ...], ...]
    #: Only where a flat row's answers share prompts: its `lengths` in groups, each a prompt and then its answers.
    #: An answer sees its prompt and itself. A group of one is a plain document.
    shared: NotRequired[tuple[tuple[int, ...], ...]]
    #: Only for pairs in a flat row: where each answer's own tokens start and stop. The chosen come first, as rows do.
    spans: NotRequired["NDArray[np.int64]"]
    #: How many labels count.
    tokens: int
    host_labels: "NDArray[np.int64]"
    #: The index in its split of each row, or of each pair.
    examples: tuple[int, ...]
    #: Only where it has images: which they are. The processor's inputs, such as pixel_values, are then beside it, and
    #: `position_ids` has a row for each axis if the model has several.
    images: NotRequired[Any]
