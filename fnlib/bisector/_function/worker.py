"""A subprocess that compiles and runs programs, so that a crash or a hang spares the caller."""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

import jax

from fnlib.bisector._function.pickling import dumps
from fnlib.bisector._processes import PREALLOCATION_VARIABLE, describe_exit, wait_until

TIMEOUT = "timeout"
_STARTUP_TIMEOUT_SECONDS = 300
_CONFIG_OVERRIDES = {
    "jax_enable_compilation_cache": False,
    "jax_disable_jit": False,
    "jax_debug_nans": False,
    "jax_debug_infs": False,
}
_INHERITED_PREFIXES = ("XLA_", "JAX_", "CUDA_", "NVIDIA_", "HIP_", "TF_", "LD_")


class WorkerError(Exception):
    """A call in the worker raised an exception, killed the process or timed out.

    Attributes:
        kind: The exception's type, the description of the exit status, or `TIMEOUT`.
    """

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail[:300]}" if detail else kind)
        self.kind = kind


class WorkerStartError(RuntimeError):
    """The worker could not unpickle or create its object."""


@dataclasses.dataclass(frozen=True)
class WorkerSpec:
    """How to start a worker. Unpickling a spec does not initialize a JAX backend."""

    executable: str
    environment: dict[str, str]
    """Variables to set in addition to those of the process that starts the worker."""
    pickled_config: bytes

    @classmethod
    def from_current_process(cls) -> Self:
        """Describe a worker that is configured like this process."""
        config = {k: v for k, v in jax.config.values.items() if "transfer_guard" not in k}
        config |= _CONFIG_OVERRIDES
        if jax.default_backend() == "cpu":
            config["jax_num_cpu_devices"] = jax.local_device_count()
        # Unpickling a device would initialize JAX in the worker before it is configured.
        device = config["jax_default_device"]
        config["jax_default_device"] = getattr(device, "platform", device)
        environment = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED_PREFIXES)}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        environment[PREALLOCATION_VARIABLE] = "false"  # This process may hold most of the GPU.
        return cls(sys.executable, environment, pickle.dumps(config))


class Worker:
    """Holds an object in a subprocess, which starts at once and again after each crash.

    Attributes:
        pickled_factory: The pair `(factory, args)` that creates the object. It must be set before
            the first call, and can be prepared while the subprocess imports JAX.
    """

    def __init__(self, spec: WorkerSpec, pickled_factory: bytes = b"") -> None:
        self._spec, self.pickled_factory = spec, pickled_factory
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()
        self._is_loaded = False
        self._start_process()

    def call(self, timeout: float, method: Callable[..., Any], *args: Any) -> Any:
        """Return `method(the object, *args)`, or raise `WorkerError`."""
        if self._process is None:
            self._start_process()
        if not self._is_loaded:
            self._load_object()
        return self._send_request(dumps((method, args)), timeout)

    def kill(self) -> None:
        """Make a call that is running on another thread fail."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self._resources.close()
        self._process, self._is_loaded = None, False

    def _start_process(self) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        self._resources.enter_context(self._connection)
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        descriptor = child_connection.fileno()
        code = f"from {__name__} import serve_requests; serve_requests({descriptor})"
        with child_connection:
            self._process = subprocess.Popen(
                [self._spec.executable, "-Pc", code],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | self._spec.environment,
                pass_fds=[descriptor],
            )
        self._resources.enter_context(self._process)
        self._resources.callback(self._process.kill)

    def _load_object(self) -> None:
        try:
            for request in (self._spec.pickled_config, self.pickled_factory):
                self._send_request(request, _STARTUP_TIMEOUT_SECONDS)
        except WorkerError as error:
            self.close()
            message = f"Could not load the program in a worker process: {error}"
            raise WorkerStartError(message) from None
        self._is_loaded = True

    def _send_request(self, request: bytes, timeout: float) -> Any:
        assert self._process is not None
        try:
            self._connection.send_bytes(request)
            if not wait_until(self._connection.poll, timeout):
                self.close()
                raise WorkerError(TIMEOUT, f"no result after {timeout:g} s")
            exception, value = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            status = describe_exit(self._process.wait())
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise WorkerError(status, last_line) from None
        if exception:
            raise WorkerError(*exception)
        return value


def serve_requests(descriptor: int) -> None:
    """Run the worker: apply the configuration, create the object, then serve method calls."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection, instance = Connection(descriptor), None

    def apply_config(config: dict[str, Any]) -> None:
        for name, value in jax.config.values.items():
            if config.get(name, value) != value:
                jax.config.update(name, config[name])

    def create_instance(request: Any) -> None:
        nonlocal instance
        factory, args = request
        instance = factory(*args)

    def call_method(request: Any) -> Any:
        method, args = request
        return jax.block_until_ready(method(instance, *args))

    setup_handlers = iter([apply_config, create_instance])
    with contextlib.suppress(EOFError):
        while request := connection.recv_bytes():
            try:
                reply = dumps((None, next(setup_handlers, call_method)(pickle.loads(request))))
            except Exception as error:
                reply = dumps(((type(error).__name__, str(error).partition("\n")[0]), None))
            connection.send_bytes(reply)


def _exit_with_parent() -> None:
    # Standard input closes when the parent dies, even while the main thread hangs in XLA.
    os.read(0, 1)
    os._exit(1)
