"""Checks of types and array shapes at the calls within the library.

They are jaxtyping's, with two savings. A nested function's checks are built once,
and not each time that it is defined. And a function that one test calls thousands of
times may be checked at a sample of those calls.
"""

import collections
import dataclasses
import functools
import inspect
import types
from pathlib import Path

import jaxtyping
from jaxtyping import jaxtyped

ROOT = Path(__file__).parents[1]
# A sample holds a function's first calls, and then one call in every `STRIDE`.
FIRST_CALLS = 20
STRIDE = 23  # a prime, so that it seldom keeps step with a loop

_calls = collections.Counter()
_checked_callers = {}


def enforce(every_call):
    """Check the modules of the library that are imported from now on.

    The command line is left out, because Typer gives its annotations another meaning.
    """

    def decorator(*, typechecker):
        return functools.partial(
            checked, typechecker=typechecker, every_call=every_call
        )

    # The import hook decorates each definition with whatever has this name.
    jaxtyping.jaxtyped = decorator
    parts = {path.stem for path in (ROOT / "mixedstate").glob("[a-z]*")}
    parts = (parts - {"cli"}) | {"inference", "models"}
    modules = [f"mixedstate.{part}" for part in parts]
    jaxtyping.install_import_hook(modules, "beartype.beartype")


def start_a_new_sample():
    _calls.clear()


def checked(definition, typechecker, every_call):
    """A function that checks its annotations, or a class whose fields are checked."""
    if not inspect.isclass(definition):
        return _checked_function(definition, typechecker, every_call)
    if dataclasses.is_dataclass(definition):
        init = definition.__init__
        if not hasattr(init, "is_checked"):
            definition.__init__ = _checked_function(init, typechecker, every_call)
    return definition


def _checked_function(function, typechecker, every_call):
    line = function.__code__.co_firstlineno
    place = f"{function.__module__}.{function.__qualname__}:{line}"
    if "<locals>" in place:
        if place not in _checked_callers:
            caller = _caller_like(function)
            _checked_callers[place] = jaxtyped(caller, typechecker=typechecker)
        with_checks = functools.partial(_checked_callers[place], function)
    else:
        with_checks = jaxtyped(function, typechecker=typechecker)

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        __tracebackhide__ = True
        _calls[place] += 1
        count = _calls[place]
        if every_call or count <= FIRST_CALLS or count % STRIDE == 0:
            return with_checks(*args, **kwargs)
        return function(*args, **kwargs)

    wrapper.is_checked = True
    return wrapper


def _caller_like(function):
    """A function that calls its first argument, and is otherwise annotated alike."""

    def call(callee, /, *args, **kwargs):
        return callee(*args, **kwargs)

    # Annotations in quotes are looked up among the function's own globals.
    caller = types.FunctionType(call.__code__, function.__globals__, function.__name__)
    caller.__qualname__ = function.__qualname__
    signature = inspect.signature(function)
    callee = inspect.Parameter("_callee", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [callee, *signature.parameters.values()]
    caller.__signature__ = signature.replace(parameters=parameters)
    return caller
