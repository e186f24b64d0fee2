"""The two libraries, behind the few calls that a run needs."""

import fcntl
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

#: A step, and its figures.
Row = tuple[int, dict[str, float]]
_USUAL_PROJECT = "stageloom"


class Tracker(Protocol):
    """One library's view of a run. Any call may fail, and is then made again."""

    #: Tells one server and project from another.
    place: str
    #: Once it is open, how many rows have reached it, if some that it took may have been lost.
    received: int | None

    def __init__(self, folder: Path, project: str | None) -> None: ...

    def create(self, name: str) -> str:
        """The id of a new run."""

    def open(self, run: str, name: str, settings: Mapping[str, Any]) -> str:
        """Goes on with that run, and says where it can be seen."""

    def send(self, rows: Sequence[Row], before: int) -> None:
        """The run has been sent `before` rows."""

    def close(self, *, finished: bool) -> None: ...


class WeightsAndBiases:
    """It drops a row whose own step goes back. So that counts rows, and charts are drawn against `step`."""

    received: int | None = None

    def __init__(self, folder: Path, project: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb, self._folder = import_module("wandb"), os.environ.get("WANDB_DIR") or str(folder)
        self._project = project or os.environ.get("WANDB_PROJECT") or _USUAL_PROJECT
        is_off = os.environ.get("WANDB_MODE") == "disabled"  # Rows then reach nobody.
        self.place = repr([self._project, os.environ.get("WANDB_ENTITY"), os.environ.get("WANDB_BASE_URL"), is_off])

    def create(self, name: str) -> str:
        return os.urandom(6).hex()

    def open(self, run: str, name: str, settings: Mapping[str, Any]) -> str:
        # By default it would also send the command line, the output, the repository and the machine's details.
        private = self._wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            host="",
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = self._wandb.init(
            project=self._project, id=run, name=name, dir=self._folder, resume="allow", settings=private
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")
        # It sends in the background, so a job that was killed whole has lost its last rows.
        self.received = None if self._run.offline else max(0, self._run.step - 1)
        return f"offline, in {Path(self._run.dir).parent}" if self._run.offline else str(self._run.url or "disabled")

    def send(self, rows: Sequence[Row], before: int) -> None:
        for count, (step, figures) in enumerate(rows, before + 1):
            self._run.log({**figures, "step": step}, step=count, commit=True)

    def close(self, *, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))


class MLflow:
    """Through its client, which sends nothing that it is not given."""

    received: int | None = None
    _METRICS_A_CALL, _PARAMS_A_CALL, _LONGEST_VALUE = 1000, 100, 500

    def __init__(self, folder: Path, project: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow, self._entities = import_module("mlflow"), import_module("mlflow.entities")
        with ExitStack() as cleanup:
            # Two runs that set up a new database at once leave it broken.
            if (uri := mlflow.get_tracking_uri()).startswith("sqlite:///"):
                with suppress(OSError):
                    cleanup.callback(
                        os.close, lock := os.open(Path(uri.removeprefix("sqlite:///")).parent, os.O_RDONLY)
                    )
                    fcntl.flock(lock, fcntl.LOCK_EX)
            self._client = mlflow.MlflowClient()
        self._project = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _USUAL_PROJECT
        self._address = re.sub(r"(?<=://)[^/]*@", "", self._client.tracking_uri)  # A password may change.
        self.place = repr([self._project, self._address])

    def create(self, name: str) -> str:
        found = self._client.get_experiment_by_name(self._project)
        experiment = found.experiment_id if found else self._client.create_experiment(self._project)
        return str(self._client.create_run(experiment, run_name=name).info.run_id)

    def open(self, run: str, name: str, settings: Mapping[str, Any]) -> str:
        client, self._run = self._client, run
        client.update_run(run, status="RUNNING", name=name)
        had = client.get_run(run).data
        values = {self._name(key): str(value)[: self._LONGEST_VALUE] for key, value in settings.items()}
        new = [self._entities.Param(key, value) for key, value in values.items() if key not in had.params]
        for at in range(0, len(new), self._PARAMS_A_CALL):
            client.log_batch(run, params=new[at : at + self._PARAMS_A_CALL], synchronous=True)
        for key, value in values.items():  # A parameter cannot be changed.
            if value != had.tags.get(f"now.{key}", had.params.get(key, value)):
                client.set_tag(run, f"now.{key}", value, synchronous=True)
        return f"run {run} of {self._project}, in {self._address}"

    def send(self, rows: Sequence[Row], before: int) -> None:
        now, metric = int(1000 * time.time()), self._entities.Metric
        metrics = [metric(self._name(key), value, now, step) for step, row in rows for key, value in row.items()]
        for at in range(0, len(metrics), self._METRICS_A_CALL):
            self._client.log_batch(self._run, metrics[at : at + self._METRICS_A_CALL], synchronous=True)

    def close(self, *, finished: bool) -> None:
        self._client.set_terminated(self._run, "FINISHED" if finished else "KILLED")

    @staticmethod
    def _name(key: str) -> str:
        """It takes few characters, and no name that could be written as a shorter path."""
        parts = re.sub(r"[^\w./ -]", "_", key[:240]).split("/")
        return "/".join(re.sub(r"^\.|^$", "_", part) for part in parts)


TRACKERS: dict[str, type[Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
