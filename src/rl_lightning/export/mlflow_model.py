"""An exported policy as an MLflow model, which `mlflow.pyfunc` loads without this package."""

import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_lightning.export.graph import Port, input_ports, output_ports
from rl_lightning.networks.policy import Policy
from rl_lightning.runs.tracking.experiments import active_run, chosen_experiment, experiment_id

if TYPE_CHECKING:
    import onnx
    from mlflow import MlflowClient
    from mlflow.entities import LoggedModel
    from mlflow.types import Schema


def _schema(ports: Sequence[Port]) -> "Schema":
    from mlflow.types import Schema, TensorSpec

    return Schema(
        [TensorSpec(np.dtype(port.dtype), (-1, *port.shape), port.name) for port in ports]
    )


def log_model(
    client: "MlflowClient",
    policy: Policy,
    model: "onnx.ModelProto",
    *,
    env: str,
    run_id: str | None,
    step: int,
) -> "LoggedModel":
    """Log it as an output of its run, or else in the experiment that a new run would get."""
    import mlflow.onnx
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import Model, ModelSignature

    run = active_run(client, run_id) if run_id else None
    experiment = (
        run.info.experiment_id if run else experiment_id(client, chosen_experiment(client) or env)
    )
    run_id = run_id if run else None
    logged = client.create_logged_model(experiment, "policy", run_id)
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(Path(scratch, "model"))
        mlflow.onnx.save_model(
            model,
            folder,
            mlflow_model=Model(run_id=run_id, model_id=logged.model_id),
            signature=ModelSignature(_schema(input_ports(policy)), _schema(output_ports(policy))),
            # Given, or MLflow would start a process to find them out.
            pip_requirements=[f"{name}=={version(name)}" for name in ("onnx", "onnxruntime")],
            onnx_execution_providers=["CPUExecutionProvider"],
            metadata={entry.key: entry.value for entry in model.metadata_props},
            save_as_external_data=False,
        )
        client.log_model_artifacts(logged.model_id, folder)
    if run:
        client.log_outputs(run.info.run_id, [LoggedModelOutput(logged.model_id, step)])
    return client.finalize_logged_model(logged.model_id, "READY")
