"""The checks of annotations, on which the other tests rely, catch what they should."""

import numpy as np
import pytest
from annotation_checks import FIRST_CALLS, STRIDE, checked
from beartype import beartype
from jaxtyping import Float, TypeCheckError

from mixedstate import inference
from mixedstate.models import motion_texture as mt

Vector = Float[np.ndarray, " n"]


def repeater(times, every_call=False):
    """A nested function, whose result has the annotated shape only if `times` is 1."""

    def repeat(x: Vector) -> "Vector":
        return np.tile(x, times)

    return checked(repeat, beartype, every_call)


def is_caught(function, *args):
    try:
        function(*args)
    except TypeCheckError:
        return True
    return False


def test_functions_and_fields_of_the_library_are_checked():
    assert is_caught(mt.render, 3)
    assert is_caught(inference.MeanField, "many")


def test_each_definition_of_a_nested_function_is_checked():
    assert not is_caught(repeater(1), np.ones(3))
    assert is_caught(repeater(1), np.ones((3, 3)))
    assert is_caught(repeater(2), np.ones(3))


@pytest.mark.parametrize(("every_call", "later"), [(False, 2), (True, 2 * STRIDE)])
def test_later_calls_are_sampled(every_call, later):
    wrong = repeater(2, every_call)
    caught = [is_caught(wrong, np.ones(3)) for _ in range(FIRST_CALLS + 2 * STRIDE)]
    assert all(caught[:FIRST_CALLS])
    assert sum(caught[FIRST_CALLS:]) == later
