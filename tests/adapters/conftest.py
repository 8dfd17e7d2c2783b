import importlib.util

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["*"]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        import torch

        metafunc.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())


def pytest_configure():
    if importlib.util.find_spec("torch") is not None:
        import fnlib_torch

        fnlib_torch.share_gpu()  # Some tests make JAX arrays before they use an adapter.
