"""Train a hidden Markov language model on the characters of a text file, which may be gzipped."""

import argparse
import gzip
import math
import time
from pathlib import Path

import jax
import numpy as np
import optax

import fnlib.circuits as fc

LENGTH = 128
BATCH_SIZE = 256
MAX_BLOCK_COUNT = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path)
parser.add_argument("--block-size", type=int, default=128, help="the possible states of one step")
parser.add_argument("--epochs", type=int, default=8)
arguments = parser.parse_args()

with (gzip.open if arguments.path.suffix == ".gz" else open)(arguments.path, "rb") as file:
    alphabet, codes = np.unique(np.frombuffer(file.read(), np.uint8), return_inverse=True)
rows = codes[: len(codes) // LENGTH * LENGTH].reshape(-1, LENGTH)
train, test = np.split(rows, [len(rows) - len(rows) // 10])
# Numbering the characters by frequency gives each of the most frequent ones a different block.
ranks = np.argsort(np.argsort(-np.bincount(train.ravel(), minlength=len(alphabet))))

key, block_count = jax.random.key(0), min(MAX_BLOCK_COUNT, len(alphabet))
emissions = fc.BlockCategorical(len(alphabet), block_count)
hmm = fc.build_hmm(emissions, units=block_count * arguments.block_size, key=key)
step_count = arguments.epochs * math.ceil(len(train) / BATCH_SIZE)
optimizer = fc.EM(optax.cosine_decay_schedule(0.6, step_count, alpha=0.05), smoothing=0.003)
fitted = fc.fit(
    hmm, ranks[train], optimizer=optimizer, epochs=arguments.epochs, batch_size=BATCH_SIZE, key=key
)

bits = -fc.log_prob(fitted.circuit, ranks[test]).mean() / LENGTH / math.log(2)
print(f"{bits:.3f} test bits per character")
print(f"{hmm.state_count} states, {time.process_time():.0f} CPU seconds")
