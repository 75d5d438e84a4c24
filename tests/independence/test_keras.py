"""Keras models are batched if their layers show that rows are independent."""

import numpy as np
import pytest

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.keras import keras
from tests.models.loading import floats, load, run

layers, ops = keras.layers, keras.ops


def residual(x):
    inner = layers.BatchNormalization()(layers.Conv2D(3, 3, padding="same", activation="relu")(x))
    return layers.Dense(2, activation="softmax")(layers.GlobalAveragePooling2D()(inner + x))


def transformer(x):
    attended = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return layers.Dense(2)(layers.Dropout(0.1)(attended[:, 0]))


def nested(x):
    return keras.Sequential([layers.Dense(8), layers.Dense(2)])(x)


# The shape of a row, and the model.
INDEPENDENT = {
    "mlp": ((4,), lambda x: layers.Dense(2)(layers.Dense(8, activation="relu")(x))),
    "residual": ((8, 8, 3), residual),
    "transformer": ((5, 4), transformer),
    "nested": ((4,), nested),
    "lstm": ((5, 4), lambda x: layers.Bidirectional(layers.LSTM(3))(layers.Masking()(x))),
    "each step": ((5, 4), lambda x: layers.Flatten()(layers.TimeDistributed(layers.Dense(2))(x))),
    "operations": ((4,), lambda x: ops.concatenate([x * 2, ops.mean(x, axis=1, keepdims=True)], axis=-1)),
    "einsum": ((5, 4), lambda x: layers.EinsumDense("abc,cd->abd", (5, 2))(x)),
    "reshaped": ((4,), lambda x: ops.transpose(ops.reshape(x, (-1, 2, 2)), (0, 2, 1))),
}
MIXING = {
    "centred": ((4,), lambda x: x - ops.mean(x, axis=0, keepdims=True)),
    "scaled by all": ((4,), lambda x: x / ops.max(ops.abs(x))),
    "running total": ((4,), lambda x: ops.cumsum(x, axis=0)),
    "softmax over rows": ((4,), lambda x: layers.Softmax(axis=0)(x)),
    "softmax of a vector": ((), lambda x: layers.Activation("softmax")(x)),
    "unit columns": ((4,), lambda x: layers.UnitNormalization(axis=-2)(x)),
    "attention over rows": ((4,), lambda x: layers.Attention()([x, x])),
    "attention to other rows": ((3, 4), lambda x: layers.Attention()([x, ops.mean(x, axis=1)])),
    "a layer as activation": ((4,), lambda x: layers.Dense(2, activation=layers.Softmax(axis=0))(x)),
    "batch statistics": ((4,), lambda x: layers.BatchNormalization()(x, training=True)),
    "nested batch statistics": (
        (4,),
        lambda x: keras.Sequential([layers.BatchNormalization()])(x, training=True),
    ),
    "average of rows": ((4,), lambda x: x - ops.average(x, axis=0)),
    "reversed": ((4,), lambda x: ops.flip(x, 0)),
    "row against row": ((1,), lambda x: ops.sum(x - ops.sum(x, axis=1), axis=1)),
    "nested": ((4,), lambda x: keras.Sequential([layers.Dense(3), layers.Softmax(axis=0)])(x)),
}


async def loaded(folder, shape, build, batch_size=None, **fields):
    x = keras.Input(shape, batch_size, name="x")
    model = keras.Model(x, build(x))
    model.save(folder / "model.keras")
    return model, await load(folder / "model.keras", **fields)


@pytest.mark.parametrize(("models", "name"), [(m, name) for m in (INDEPENDENT, MIXING) for name in m])
async def test_a_keras_model_is_batched_only_if_a_row_alone_gets_the_same(tmp_path, models, name):
    shape, build = models[name]
    model, runner = await loaded(tmp_path, shape, build)
    x = floats(6, *shape)
    together = model.predict_on_batch(x)
    alone = np.concatenate([model.predict_on_batch(x[row : row + 1]) for row in range(6)])
    assert np.allclose(alone, together, atol=1e-5) == runner.signature.batched == (models is INDEPENDENT)
    (answer,) = (await run(runner, x=x)).values()
    np.testing.assert_allclose(answer, together, atol=1e-5)


async def test_a_stateful_layer_is_not_batched_and_starts_from_its_saved_state(tmp_path):
    model, runner = await loaded(tmp_path, (5, 4), layers.GRU(3, stateful=True), batch_size=2)
    x = floats(2, 5, 4)
    assert not runner.signature.batched
    for _ in range(2):
        (answer,) = (await run(runner, x=x)).values()
        np.testing.assert_allclose(answer, model.predict_on_batch(x), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dropout(0.5),
        lambda: keras.Sequential([layers.Dropout(0.5)]),
        lambda: layers.LSTM(4, dropout=0.5),
    ],
    ids=["alone", "nested", "recurrent"],
)
async def test_dropout_that_is_fixed_to_training_is_refused_unless_it_is_allowed(tmp_path, make):
    def build(x):
        return make()(layers.Dense(64)(x), training=True)

    with pytest.raises(LoadError, match=r"training=True.*allowRandom"):
        await loaded(tmp_path, (2, 4), build)
    _, runner = await loaded(tmp_path, (2, 4), build, options={"allowRandom": True})
    first, second = [next(iter((await run(runner, x=floats(1, 2, 4))).values())) for _ in range(2)]
    assert not np.array_equal(first, second)
