"""Dynamic textures in video, described by mixed-state models of their motion (Crivelli et al. 2013)."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.models.motion_texture.changes import Changes, Detector, Reading, detect_changes, watch
    from mixedstate.models.motion_texture.fitting import PairFit, fit_clip, fit_pairs
    from mixedstate.models.motion_texture.flow import Measurement, motion_maps, normal_flow
    from mixedstate.models.motion_texture.jobs import ChangesJob, DescribeJob, FitJob, RecognizeJob
    from mixedstate.models.motion_texture.recognizer import Described, MotionDescriptor, Recognizer
    from mixedstate.models.motion_texture.regions import Energy
    from mixedstate.models.motion_texture.segmentation import (
        Segmentation,
        Segmented,
        segment,
        segment_fields,
        segment_pairs,
    )
    from mixedstate.models.motion_texture.space_time import Episode, History, follow_regions
    from mixedstate.models.motion_texture.synthetic import render, render_scene

__all__ = [
    "Changes",
    "ChangesJob",
    "DescribeJob",
    "Described",
    "Detector",
    "Energy",
    "Episode",
    "FitJob",
    "History",
    "Measurement",
    "MotionDescriptor",
    "PairFit",
    "Reading",
    "RecognizeJob",
    "Recognizer",
    "Segmentation",
    "Segmented",
    "detect_changes",
    "fit_clip",
    "fit_pairs",
    "follow_regions",
    "motion_maps",
    "normal_flow",
    "render",
    "render_scene",
    "segment",
    "segment_fields",
    "segment_pairs",
    "watch",
]

__getattr__, __dir__ = _lazy.attach(__name__)
