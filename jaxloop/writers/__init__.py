"""Writers record metrics. They have the methods of `clu.metric_writers.MetricWriter`."""

from jaxloop.writers._background import BackgroundWriter
from jaxloop.writers._base import Writer
from jaxloop.writers._base import outcome_of as outcome_of
from jaxloop.writers._comet import CometWriter
from jaxloop.writers._console import ConsoleWriter
from jaxloop.writers._csv import CsvWriter
from jaxloop.writers._jsonl import JsonlWriter
from jaxloop.writers._mlflow import MlflowWriter
from jaxloop.writers._multi import MultiWriter
from jaxloop.writers._tensorboard import TensorBoardWriter
from jaxloop.writers._wandb import WandbWriter

__all__ = [
    "BackgroundWriter",
    "CometWriter",
    "ConsoleWriter",
    "CsvWriter",
    "JsonlWriter",
    "MlflowWriter",
    "MultiWriter",
    "TensorBoardWriter",
    "WandbWriter",
    "Writer",
]
