"""The `fnlib` command, with its subcommands `bisect` and `fusion`."""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import operator
import os
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

# JAX is imported only after the user's file, which may set JAX's environment variables.
if TYPE_CHECKING:
    from fnlib.bisector import Diagnosis

_FUNCTION_OPTIONS = ("args", "reference", "rtol", "atol")
_COMMAND_OPTIONS = ("skip_on", "bad_on", "fresh", "protect")


@dataclasses.dataclass(frozen=True)
class _Target:
    """What `FILE.py:FN` refers to."""

    module: ModuleType
    fn: Any
    args: tuple[Any, ...]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
        argv: The arguments, by default `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for any verdict but "agrees", 2 for an error and 130 for
        an interrupt.
    """
    options = _create_parser().parse_args(argv)
    try:
        with _interrupt_on_termination():
            return options.run(options)
    except (ValueError, TypeError, OSError) as error:
        _print_error(f"error: {error}", error)
        return 2
    except Exception:  # An uncaught exception would exit with 1, which means a verdict.
        traceback.print_exc()
        return 2
    except KeyboardInterrupt as interrupt:
        hint = "; run the same command to resume" if getattr(options, "cmd", None) else ""
        _print_error(f"interrupted{hint}", interrupt)
        return 130


def _print_error(message: str, exception: BaseException) -> None:
    for line in (message, *getattr(exception, "__notes__", ())):
        print(f"fnlib: {line}", file=sys.stderr)


@contextlib.contextmanager
def _interrupt_on_termination() -> Generator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, so that a probed program is killed too."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _disable_preallocation() -> Generator[None]:
    """Leave the GPU's memory to the bisector's worker, unless the user has chosen otherwise."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    with contextlib.ExitStack() as stack:
        if name not in os.environ:
            os.environ[name] = "false"
            stack.callback(os.environ.pop, name, None)
        yield


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fnlib")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    target_settings: dict[str, Any] = {
        "metavar": "FILE.py:FN",
        "help": "a function, in a file that also defines `args`",
    }

    summary = "find the line, the fusion and the pass behind a wrong result under jit"
    bisect = subcommands.add_parser("bisect", help=summary, description=summary)
    bisect.set_defaults(run=_run_bisect)
    subject = bisect.add_mutually_exclusive_group(required=True)
    subject.add_argument("target", nargs="?", **target_settings)
    subject.add_argument("--cmd", help="a shell command: exit 0 is good, 125 skip, any other bad")
    add = bisect.add_argument
    add(
        "--check",
        help="with --cmd, a command that classifies the output on its standard input; "
        "otherwise the name of a predicate on the result, in the file",
    )
    add("--timeout", type=float, metavar="SECONDS", help="the time limit for each run")
    add("--json", type=Path, metavar="FILE", help="write the diagnosis here; - for standard output")
    add("--reproducer", type=Path, metavar="FILE", help="write a script for a bug report here")
    add("--include-data", action="store_true", help="put real values in the reproducer")
    add = bisect.add_argument_group("with --cmd").add_argument
    add("--bad-on", metavar="REGEX", help="a run whose output matches is bad")
    add("--skip-on", metavar="REGEX", help="a run whose output matches is skipped")
    add("--fresh", action="store_true", default=None, help="do not resume an interrupted run")
    add(
        "--protect",
        action="append",
        metavar="PATH",
        help="back up this output path first; repeatable; required without seccomp notifications",
    )
    add = bisect.add_argument_group("with FILE.py:FN").add_argument
    add("--reference", metavar="NAME", help="the expected result, or a function that computes it")
    add("--rtol", type=float, help="the relative tolerance")
    add("--atol", type=float, help="the absolute tolerance")

    summary = "list the kernels that XLA compiles a function into"
    fusion = subcommands.add_parser("fusion", help=summary, description=summary)
    fusion.set_defaults(run=_run_fusion)
    fusion.add_argument("target", **target_settings)
    for subcommand in (bisect, fusion):
        subcommand.add_argument("--args", metavar="NAME", help="the arguments' name in the file")
    return parser


def _run_bisect(options: argparse.Namespace) -> int:
    _check_bisect_options(options)
    prints_json = str(options.json) == "-"
    log = functools.partial(print, file=sys.stderr if prints_json else sys.stdout, flush=True)
    if options.cmd is None:
        # Whatever the function prints while it is traced must stay out of the JSON.
        output = sys.stderr if prints_json else sys.stdout
        with _disable_preallocation(), contextlib.redirect_stdout(output):
            diagnosis = _bisect_function(options, log)
    else:
        from fnlib.bisector import bisect_command

        names = ("skip_on", "bad_on", "check", "timeout", "include_data", "protect")
        settings = {name: getattr(options, name) for name in names}
        diagnosis = bisect_command(options.cmd, resume=not options.fresh, progress=log, **settings)
    # The diagnosis is printed first, so that a failed write cannot lose it.
    log(f"\n{diagnosis}")
    if options.reproducer and diagnosis.reproducer:
        options.reproducer.write_text(diagnosis.reproducer.script, encoding="utf-8")
        print(f"wrote {options.reproducer}", file=sys.stderr)
    elif options.reproducer:
        print("there is no reproducer to write", file=sys.stderr)
    if prints_json:
        print(diagnosis.to_json())
    elif options.json:
        options.json.write_text(diagnosis.to_json() + "\n")
    return int(diagnosis.verdict != "agrees")


def _check_bisect_options(options: argparse.Namespace) -> None:
    is_command = options.cmd is not None
    for name in _FUNCTION_OPTIONS if is_command else _COMMAND_OPTIONS:
        if getattr(options, name) is not None:
            requirement = "FILE.py:FN" if is_command else "--cmd"
            raise ValueError(f"--{name.replace('_', '-')} applies only with {requirement}.")
    words = options.cmd.split() if is_command else [options.target.rpartition(":")[0]]
    used_paths = {Path(word).resolve() for word in words if word.endswith(".py")}
    for name in ("json", "reproducer"):
        if (path := getattr(options, name)) is None:
            continue
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"--{name} must be a file in an existing directory, got {path}.")
        if path.resolve() in used_paths:
            raise ValueError(f"--{name} must not be the program or another output, got {path}.")
        used_paths.add(path.resolve())


def _bisect_function(options: argparse.Namespace, log: Callable[[Any], None]) -> "Diagnosis":
    target = _load_target(options)
    from fnlib import bisector

    backend = _find_torch_backend(target)
    if backend and (options.reference or options.check):
        raise ValueError(
            "--reference and --check do not apply to torch, which is compared with eager."
        )
    settings = {
        name: getattr(options, name) for name in ("rtol", "atol", "timeout", "include_data")
    }
    # `expected` belongs to `args`, and to no other arguments.
    has_expected = hasattr(target.module, "expected") and options.args in (None, "args")
    if has_expected and not (options.reference or backend):
        log("comparing with `expected`")
        settings["reference"] = target.module.expected
    for name in ("reference", "check"):
        if attribute_name := getattr(options, name):
            settings[name] = _get_attribute(target.module, attribute_name)
    settings = {name: value for name, value in settings.items() if value is not None}
    return (backend or bisector).bisect(target.fn, *target.args, progress=log, **settings)


def _run_fusion(options: argparse.Namespace) -> int:
    target = _load_target(options)
    from fnlib.fusion import report

    backend = _find_torch_backend(target)
    print((backend.explain if backend else report)(target.fn, *target.args))
    return 0


def _find_torch_backend(target: _Target) -> ModuleType | None:
    """Return the `torch.compile` backend if the target is a torch module or takes tensors."""
    import jax

    torch = sys.modules.get("torch")
    values = [target.fn, *jax.tree.leaves(target.args)]
    if torch and any(isinstance(value, torch.Tensor | torch.nn.Module) for value in values):
        return importlib.import_module("fnlib_torch.backend")
    return None


def _load_target(options: argparse.Namespace) -> _Target:
    """Import the file of `FILE.py:FN`, and look up the function and its arguments."""
    file, _, name = options.target.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location("fnlib_target", path)
    if not name or spec is None or spec.loader is None:
        raise ValueError(f"Expected FILE.py:FN, such as model.py:step, got {options.target!r}.")
    if not path.is_file():
        raise ValueError(f"The file {file} does not exist.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    argv, sys.argv = sys.argv, [file]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except Exception as error:
        raise RuntimeError(f"Importing {file} failed.") from error
    finally:
        sys.argv = argv
    args_name = options.args or "args"
    fn, args = _get_attribute(module, name), _get_attribute(module, args_name)
    args = args() if inspect.isfunction(args) else args
    if not isinstance(args, tuple | list):
        raise ValueError(f"`{args_name}` in {file} must be a tuple, got {type(args).__name__}.")
    return _Target(module, fn, tuple(args))


def _get_attribute(module: ModuleType, name: str) -> Any:
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise ValueError(f"{module.__file__} does not define `{name}`.") from None


if __name__ == "__main__":
    sys.exit(main())
