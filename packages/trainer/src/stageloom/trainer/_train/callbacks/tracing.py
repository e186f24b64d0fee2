"""run.trace."""

from stageloom.trainer._run.folder import TRACE
from stageloom.trainer._train.callback import Callback, TrainerState


class Tracing(Callback):
    """Has one step write a Perfetto trace."""

    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_begin(self, state: TrainerState) -> None:
        state.trace = state.folder / TRACE if state.step == self._step else None
