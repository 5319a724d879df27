"""What is too large is refused before anything is allocated."""

import numpy as np
import pytest
from reference import PHI_A, published

import mixedstate as ms
from mixedstate import inference
from mixedstate.models import motion_clusters


@pytest.mark.parametrize("verb", [inference.sample, inference.trace])
@pytest.mark.parametrize("sweeps", [None, 1])
def test_too_many_draws(verb, sweeps, key):
    with pytest.raises(ms.LimitError, match="values in all draws"):
        verb(key, published(PHI_A), (4, 4), draws=10**9, sweeps=sweeps)


def test_too_many_edges():
    with pytest.raises(ms.LimitError, match="edges is past"):
        ms.Graph.complete(20_000)


def test_too_many_pixels_for_their_layers():
    frames = np.zeros((2, 1500, 1500), np.uint8)
    frames[0, ::2] = 255
    with pytest.raises(ms.LimitError, match="for up to 64 layers"):
        motion_clusters.segment(frames, 64)


def test_a_complete_graph_has_a_colour_for_each_site():
    colours, count = ms.Graph.complete(40).colours((40,))
    assert count == len(set(colours.tolist())) == 40
