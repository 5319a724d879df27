"""The tuned constants of the default method.

Grey levels are those of frames scaled to a standard deviation of 50, costs are in nats,
and a window is the odd side of a square, in pixels of the image that it is used on.
"""

import dataclasses
import math
import numbers
from typing import Any

from mixedstate import limits
from mixedstate.errors import DataError

# What may stand for each declared type of number, NumPy's scalars included.
_NUMBER_TYPES = {int: numbers.Integral, float: numbers.Real}


def _check_fields(settings: Any, may_be_zero: tuple[str, ...] = ()) -> None:
    """Raise unless each field is of its declared type, and each number is positive."""
    for field in dataclasses.fields(settings):
        name = field.name
        value = getattr(settings, name)
        declared: Any = field.type
        if not isinstance(value, _NUMBER_TYPES.get(declared, declared)):
            raise DataError(f"{name} must be of type {declared.__name__}: {value!r}")
        if declared not in _NUMBER_TYPES:
            continue
        if not 0 <= value < math.inf:
            raise DataError(f"{name} must be finite and not negative: {value!r}")
        if value == 0 and name not in may_be_zero:
            raise DataError(f"{name} must be above 0")
        if name.endswith("window") and value % 2 == 0:
            raise DataError(f"{name} must be odd, so that it has a centre: {value!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matching:
    """The rough dense flow: block matching on a pyramid, refined by Lucas–Kanade.

    Attributes:
        coarse_pixels: Frames are halved until they have at most this many pixels.
        small_side: Frames are halved at least twice, or once if a side is below this.
        reach: The largest shift that is searched, in pixels of the frame.
        least_radius: The search reaches at least this far in pixels of the coarsest
            level, and so further than `reach` in a large frame.
        detail_window: The mean over this window is removed before matching, so that a
            change of exposure hardly matters.
        window: The side of a block.
        block_cap: The most that one pixel's difference adds to a block's cost. A pixel
            that leaves the frame adds half of it.
        shift_penalty: The cost for each pixel of shift, which settles flat regions.
        fill_window: A shift that fails the forward–backward check is replaced by the
            mean of those that pass within this window.
        neighbour_distance: How far away a pixel looks for a neighbour's better flow. At
            the coarsest level it also looks at half that distance, and so on down to 1.
        mismatch_cap: The most that one pixel adds when two flows are compared.
        steps: The Lucas–Kanade steps at each level.
        step_cap: The largest difference in grey level that such a step follows.
        damping: The precision that holds each step near the flow so far.
        mismatch_ratio: A match has no confidence once its mismatch is this many times
            the local contrast, plus `mismatch_floor`.
        mismatch_floor: The mismatch at which a flat region loses all confidence.
        flat_contrast: The local contrast at which confidence is halved.
        inconsistent_confidence: The factor for a match that fails the check.
    """

    coarse_pixels: int = 20_000
    small_side: int = 128
    reach: int = 36
    least_radius: int = 9
    detail_window: int = 7
    window: int = 5
    block_cap: float = 10.0
    shift_penalty: float = 0.01
    fill_window: int = 7
    neighbour_distance: int = 4
    mismatch_cap: float = 12.0
    steps: int = 3
    step_cap: float = 15.0
    damping: float = 0.5
    mismatch_ratio: float = 2.4
    mismatch_floor: float = 0.1
    flat_contrast: float = 1.0
    inconsistent_confidence: float = 0.3

    def __post_init__(self) -> None:
        _check_fields(self, ("shift_penalty", "steps", "inconsistent_confidence"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Proposals:
    """The first motions: many local fits to the matches, of which a few are chosen.

    Errors are in pixels, and radii in units of half the frame's longer side.

    Attributes:
        points: About how many matches are used.
        candidates: How many places are drawn. Each gives a shift and an affine fit.
        least_radius: The smallest radius of a local fit.
        radius_ratio: The largest radius over the smallest. Radii are log-uniform.
        local_steps: The reweighted least-squares steps of a local fit.
        local_scale: The error at which a match has half its weight in a local fit.
        strain_ridge: The penalty on a fit's slopes, for each unit of weight.
        strain_length: A motion's strain, times this length, counts as a further error.
            Otherwise one motion would stretch across two objects.
        error_cap: Errors beyond this all cost alike.
        linear_cost: An error e costs e² + linear_cost · e. The square seeks out objects
            that move distinctly, and the linear term the finer layers.
        error_floor: The linear term is rounded off below this error.
        passes: The passes over the clusters: the first chooses, and the rest exchange.
        joint_steps: The rounds of giving each match to its best motion and refitting.
        joint_scale: The error at which a match has half its weight in those rounds.
        loyalty: The share of its squared error that a match forgives its own layer.
        keep_ratio: The previous pair's motions are kept while they cost less than this
            many times what a fresh choice does.
    """

    points: int = 2000
    candidates: int = 96
    least_radius: float = 0.06
    radius_ratio: float = 10.0
    local_steps: int = 4
    local_scale: float = 0.7
    strain_ridge: float = 0.0002
    strain_length: float = 10.0
    error_cap: float = 10.0
    linear_cost: float = 5.0
    error_floor: float = 0.1
    passes: int = 3
    joint_steps: int = 6
    joint_scale: float = 0.5
    loyalty: float = 0.75
    keep_ratio: float = 1.5

    def __post_init__(self) -> None:
        steps = ("local_steps", "joint_steps")
        _check_fields(
            self, (*steps, "strain_length", "linear_cost", "keep_ratio", "loyalty")
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Polishing:
    """The local correction of the layers' flow, for detail that affine motions miss.

    Attributes:
        steps: The robust Lucas–Kanade steps. With 0 the flow is that of the layers.
        detail_window: The mean over this window is removed from both frames.
        window: The window over which each correction is fitted.
        outlier_variance: The squared residual at which a pixel has half its weight.
        damping: The precision that holds each correction near zero.
    """

    steps: int = 2
    detail_window: int = 7
    window: int = 7
    outlier_variance: float = 10.0
    damping: float = 10.0

    def __post_init__(self) -> None:
        _check_fields(self, ("steps",))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AffineLayers:
    """The default method. Pass one as `preset` to vary it.

    Each layer has an affine motion. Under it, a pixel's residual between the first
    frame and the warped second follows Student's t. EM runs at half resolution, layers
    that are not needed are dropped, and one last round runs at full resolution. Grey
    levels are those of frames scaled to a standard deviation of 50. Costs are in nats.

    Attributes:
        matching: How the rough dense flow is found.
        proposals: How the first motions are chosen from it.
        polishing: How the final flow is corrected.
        rounds: The rounds of EM at half resolution.
        sweeps: The sweeps of belief propagation in each, unless an engine is given.
        degrees_of_freedom: Those of the residual's t distribution.
        noise_variance: Its squared scale where the frame is flat.
        flow_variance: What that gains for each unit of squared gradient: the variance,
            in square pixels, of the flow about the layer's motion.
        occlusion_cost: The most that a residual costs, since its pixel may be hidden.
        outside_cost: The cost of a pixel that its motion takes out of the frame.
        residual_weight: The weight of those costs in a pixel's score.
        match_weight: The weight of the distance from the motion to the pixel's match.
        spread_penalty: How strongly a match prefers a layer whose own matches follow it
            closely: the factor on the logarithm of the layer's spread.
        spread_floor: The least spread of a layer's matches, in square pixels.
        spread_stride: Spreads are estimated on every such row and column.
        share_weight: The weight of the logarithm of a layer's share of the frame. At
            full weight the largest layer would grow without end.
        share_floor: It is added to every share, so that an empty layer can return.
        memory: What a pixel with detail gains by staying in its layer.
        switch_cost: What any pixel loses by passing from one object to another.
        edge_contrast: The step in grey level over which neighbours decouple.
        coupling_weight: The factor on the published coupling, −log(compatibility). It
            is large because the residuals of neighbours are far from independent.
        coupling_cap: The strongest coupling at full resolution.
        fit_pixels: Motions are refitted on about this many pixels for each layer.
        fit_steps: The Gauss–Newton steps of each refit.
        fit_damping: The precision that holds each step near zero.
        over_relaxation: The factor on each step, since reweighted steps fall short.
        exposure_floor: It is added to each frame's variance when the gain is estimated.
        most_clusters: How many layers "auto" starts from.
        least_gain: Under "auto", what a layer must gain for each pixel of the frame.
        least_own_gain: What it must also gain for each of its own pixels.
        distinct_gain: With a given count, a layer that gains less than this for each
            pixel of the frame repeats another, and is left empty.

    Example:
        >>> from mixedstate.models import motion_clusters
        >>> frames, truth = motion_clusters.crossing_figures()
        >>> preset = motion_clusters.AffineLayers(most_clusters=2)
        >>> motion_clusters.segment(frames, preset=preset).n_clusters
        2
    """

    matching: Matching = Matching()
    proposals: Proposals = Proposals()
    polishing: Polishing = Polishing()
    rounds: int = 3
    sweeps: int = 2

    # The score of a pixel under a layer.
    degrees_of_freedom: float = 2.0
    noise_variance: float = 1.5
    flow_variance: float = 0.16
    occlusion_cost: float = 3.0
    outside_cost: float = 1.5
    residual_weight: float = 0.8
    match_weight: float = 0.1
    spread_penalty: float = 4.0
    spread_floor: float = 1.0
    spread_stride: int = 4
    share_weight: float = 0.015
    share_floor: float = 1e-4
    memory: float = 0.3
    switch_cost: float = 2.0

    # The coupling of neighbours.
    edge_contrast: float = 30.0
    coupling_weight: float = 8.0
    coupling_cap: float = 15.0

    # Refitting the motions.
    fit_pixels: int = 4000
    fit_steps: int = 3
    fit_damping: float = 0.5
    over_relaxation: float = 1.5
    exposure_floor: float = 1.0

    # Choosing the layers to keep.
    most_clusters: int = 8
    least_gain: float = 0.004
    least_own_gain: float = 0.25
    distinct_gain: float = 2e-4

    def __post_init__(self) -> None:
        weights = ("residual_weight", "match_weight", "share_weight", "coupling_weight")
        costs = ("outside_cost", "spread_penalty", "flow_variance", "least_own_gain")
        _check_fields(
            self, (*weights, *costs, "sweeps", "fit_steps", "memory", "switch_cost")
        )
        limits.require(self.most_clusters, limits.REGIONS, "most_clusters")
