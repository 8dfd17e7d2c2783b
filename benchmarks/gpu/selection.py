"""The benchmarks and tests that run on a GPU."""

# (suite, case pattern, peer pattern), in order of priority.
BENCHMARKS = [
    ("circuit_trees", "bfloat16", ""),
    ("circuits", "rank-1", ""),
    ("pair_layers", "block N=384", ""),
    ("circuits", "quad-tree cp 64 step", ""),
    ("pair_layers", "attention N=384", ""),
    ("circuit_sequences", "", ""),
    ("circuit_trees", "float32", ""),
    ("circuits", "cp 512 step", "eager"),
    ("circuits", "(cp 256|graph cp 64|tucker 16) step", "eager"),
    ("pair_layers", "block N=768 .* forward$", ""),
    ("circuits", "quad-tree cp 64 (forward|gradient)", ""),
    ("autochunk", "attention$|loss$", ""),
]

# These tests replay faults of XLA:CPU, simulate devices on the CPU, or compute nothing.
EXCLUDED_TESTS = [
    "tests/bisector",
    "tests/jaxprs",
    "tests/test_*.py",
    "*devices*",
    "*mesh*",
]
