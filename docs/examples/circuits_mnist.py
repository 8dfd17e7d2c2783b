"""Train a circuit on MNIST, from an .npz file with the uint8 arrays x_train and x_test."""

import argparse
import math
import time

import jax
import numpy as np
import optax

import fnlib.circuits as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--units", type=int, default=64)
parser.add_argument("--epochs", type=int, default=4)
options = parser.parse_args()

data = np.load(options.file)
train, validation = np.split(data["x_train"], [len(data["x_train"]) * 29 // 30])
build_key, fit_key = jax.random.split(jax.random.key(0))
batch_size = 256
step_count = options.epochs * math.ceil(len(train) / batch_size)

start = time.perf_counter()
graph = fc.quad_tree((28, 28), arity=4)
circuit = fc.build(graph, fc.Categorical(256), fc.CP(), units=options.units, key=build_key)
fitted = fc.fit(
    circuit,
    train,
    optimizer=fc.EM(optax.cosine_decay_schedule(0.5, step_count, alpha=0.01), smoothing=0.1),
    epochs=options.epochs,
    batch_size=batch_size,
    validation=validation,
    key=fit_key,
)
seconds = time.perf_counter() - start

bits = -fc.log_prob(fitted.circuit, data["x_test"]).mean() / (28 * 28 * math.log(2))
print(f"{circuit}: {bits:.3f} test bits per dimension after {seconds:.0f} s")
