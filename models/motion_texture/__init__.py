"""Dynamic textures in video, described by mixed-state models of their motion (Crivelli et al. 2013)."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.models.motion_texture.fitting import PairFit, fit_clip, fit_pairs
    from mixedstate.models.motion_texture.flow import Measurement, motion_maps, normal_flow
    from mixedstate.models.motion_texture.synthetic import render, render_scene

__all__ = [
    "Measurement",
    "PairFit",
    "fit_clip",
    "fit_pairs",
    "motion_maps",
    "normal_flow",
    "render",
    "render_scene",
]

__getattr__, __dir__ = _lazy.attach(__name__)
