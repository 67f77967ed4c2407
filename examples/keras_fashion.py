"""Trains a Keras CNN on Fashion-MNIST, with a chief and a worker that share each batch.

    oarlock run examples/keras_fashion.py main --data data --hp.epochs 3
    oarlock get last results

Needs tensorflow and tf-keras, since Keras 3's `fit` does not work across workers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import oarlock as ol
from fashion_files import columns, download


@dataclass(frozen=True)
class Hyperparameters:
    """
    Attributes:
        epochs: Passes over the training images.
        batch_size: Images in each step, for both ranks together.
        lr: Adam's learning rate, which halves with each epoch.
        steps: Ends each epoch after so many.
    """

    epochs: int = 2
    batch_size: int = 100
    lr: float = 2e-3
    steps: int | None = None


class Trained(NamedTuple):
    accuracy: float
    loss: float
    model: ol.Dir


def arrays(data: ol.Dir, part: str) -> tuple[Any, ...]:
    table = ol.Table(data, columns(part))
    return tuple(map(np.stack, zip(*(table[row] for row in range(len(table))), strict=True)))


@ol.task(gang=ol.TensorFlow(chief=1, workers=1), retries=2, cache=True, env={"TF_USE_LEGACY_KERAS": "1"})
def train(data: ol.Dir, hp: Hyperparameters) -> Trained:
    import tensorflow as tf
    import tf_keras as keras

    place, layers = ol.context(), keras.layers
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        blocks = [
            each
            for width in (16, 32)
            for each in (layers.Conv2D(width, 3, activation="relu"), layers.MaxPool2D())
        ]
        first = keras.Input((28, 28)), layers.Rescaling(1 / 255), layers.Reshape((28, 28, 1))
        model = keras.Sequential([*first, *blocks, layers.Flatten(), layers.Dense(10, activation="softmax")])
        model.compile(keras.optimizers.Adam(), "sparse_categorical_crossentropy", metrics=["accuracy"])

    # With one seed both ranks have the same batches, and TensorFlow gives each its half.
    training = tf.data.Dataset.from_tensor_slices(arrays(data, "train")).shuffle(60_000, seed=0)
    callbacks = [
        keras.callbacks.BackupAndRestore(str(place.statedir)),
        keras.callbacks.LearningRateScheduler(lambda epoch: hp.lr / 2**epoch),
    ]
    model.fit(
        training.batch(hp.batch_size).take(hp.steps or -1), epochs=hp.epochs, callbacks=callbacks, verbose=2
    )
    loss, accuracy = model.evaluate(
        tf.data.Dataset.from_tensor_slices(arrays(data, "t10k")).batch(500), verbose=0
    )
    # All ranks must save, each to a place of its own. The chief's result is the job's.
    model.save(place.workdir / "model")
    return Trained(accuracy, loss, ol.Dir(place.workdir / "model"))


@ol.workflow
def main(data: Path = Path("data"), hp: Hyperparameters = Hyperparameters()) -> Trained:
    """
    Args:
        data: Holds Fashion-MNIST, which is downloaded if it is not there.
    """
    download(data)
    return train(ol.Dir(data), hp)
