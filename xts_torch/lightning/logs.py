"""Send scores and pictures to a Trainer's loggers."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure


def _is_mlflow(logger: object) -> bool:
    # By name, as the class exists in both of Lightning's packages.
    return any(base.__name__ == "MLFlowLogger" for base in type(logger).__mro__)


def log_scores(
    trainer: Trainer, module: LightningModule, overall: dict[str, float], by_class: dict[str, float]
) -> None:
    """Log both under their keys. MLflow alone gets `key_class_0` for `key/class_0`.

    Its file store makes a file of each key, which cannot be another key's folder too.
    """
    translate = any(map(_is_mlflow, trainer.loggers))
    # Every rank holds all scores, so syncing changes nothing; it only quiets Lightning.
    module.log_dict(overall, sync_dist=True, reduce_fx="max")
    module.log_dict(by_class, sync_dist=True, reduce_fx="max", logger=False if translate else None)
    if translate and trainer.is_global_zero:
        flat = {"_".join(key.rsplit("/", 1)): value for key, value in by_class.items()}
        step = trainer.fit_loop.epoch_loop._batches_that_stepped  # Lightning's own for the others
        for logger in trainer.loggers:
            logger.log_metrics(flat if _is_mlflow(logger) else by_class, step)


def log_picture(trainer: Trainer, key: str, draw: Callable[[], Figure]) -> None:
    """Draw a figure for each logger that takes one. A failure is only a warning."""
    step = trainer.global_step
    for logger in trainer.loggers:
        try:
            writer: Any = getattr(logger, "experiment", None)
            if hasattr(logger, "log_image"):
                logger.log_image(key=key, images=[draw()], step=step)
            elif _is_mlflow(logger):
                writer.log_figure(logger.version, draw(), f"{key}/step_{step}.png")
            elif hasattr(writer, "add_figure"):
                writer.add_figure(key, draw(), step, close=False)
        except Exception as error:
            warnings.warn(
                f"{type(logger).__name__} did not take the example attributions ({error!r}). "
                "log_figures=False turns them off",
                stacklevel=1,
            )
