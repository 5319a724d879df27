"""The tuned constants of the video tasks, which were chosen on the benchmarks."""

import dataclasses
import math
import numbers
from typing import Any

from mixedstate.errors import DataError
from mixedstate.models.motion_texture.channels import SEGMENTATION, Channel


def _require(settings: Any, names: str, low: float, high: float = math.inf) -> None:
    """Raise unless each named field is finite, in the range, and whole if an `int`."""
    types = {field.name: field.type for field in dataclasses.fields(settings)}
    for name in names.split():
        value = getattr(settings, name)
        if types[name] is int:
            noun = "a whole number"
            valid = isinstance(value, numbers.Integral)
        else:
            noun = "a number"
            valid = isinstance(value, numbers.Real) and math.isfinite(value)
        if not valid or not low <= value <= high:
            limit = "up" if high == math.inf else f"to {high:g}"
            raise DataError(
                f"{name} must be {noun} from {low:g} {limit}, not {value!r}"
            )


# The lower limit of a setting that must not be zero.
_POSITIVE = 1e-9


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentationSettings:
    """The constants of the default segmentation. Pass one as `preset` to vary them.

    Costs are in nats for a cell, and for each unit of the channels' total weight.

    Attributes:
        channels: The views of the motion, each with its model and its weight.
        cell_side: The side of a cell in pixels, unless that gives too many cells.
        most_cells: Cells grow so that a frame has no more than about this many.
        cell_sites: A cell's evidence counts as this many sites, whatever its size.
        scale_freedom: Each cell has its own scale, with a prior of this many degrees of
            freedom. The fewer, the less an odd cell can cost.
        atom_weight: How much a channel's zeros count, beside its other values.
        least_share: The least probability that a class gives to zero, or to the rest.
        prior_cells: Each class is shrunk toward the whole frame by this many cells.
        shrinkage: The ridge of the regressions; see `inference.LeastSquares`.
        smoothness: What two neighbouring cells gain by having the same label.
        start_classes: How many classes are grown from random patches, over all starts.
        start_radius: The half-width of such a patch, as a share of the frame's side.
        start_rounds: How often the starts are refitted and relabelled.
        start_blur: The width, in cells, of the blur that smooths their labels.
        finished_starts: How many of the best starts the label engine finishes.
        finishing_rounds: The most rounds that it takes over each.
        most_textures: The most classes that "auto" chooses.
        second_class_gain: What a second class must gain for "auto" to keep it. This is
            divided by the root of the number of opening pairs.
        further_class_gain: The same for each further class.
        opening_pairs: The classes are found on this many pairs together.
        memory: The share of a cell's evidence that comes from earlier pairs.
        learning_rate: The share of a class's moments that comes from the newest pair.
        surprise: A class forgets its past if a fit to the newest pair gains this much.
        still_share: A class is still if less than this share of its pixels move.
        newcomer_gain: What a class that appears in mid-clip must gain, beyond what the
            same regions would have gained before.
        example_share: The share of a class's first model that comes from its examples.
        known_weight: How much the known `models` count, beside the channels' weights.
        known_cost: No known model costs a pixel more nats than this above the best one.
        still_cost: The same for a known still class, at a pixel that moves.
        misfit_weight: Which known classes are present is judged by their models' log
            likelihood, less this many times what fits to their regions would gain.
        misfit_scale: Beyond this many nats a pixel, that gain counts logarithmically.
        known_class_gain: Each class must raise that by this many nats a pixel.
        renaming_gain: The search is run again when giving the regions other known
            models would gain this many nats a pixel.
        known_drift: It is also run again when the share of cells on which the known
            models disagree with the labels has risen by this much.
    """

    channels: tuple[Channel, ...] = dataclasses.field(default=SEGMENTATION, repr=False)
    cell_side: int = 4
    most_cells: int = 8000
    cell_sites: float | int = 16.0
    scale_freedom: float | int = 30.0
    atom_weight: float | int = 0.1
    least_share: float | int = 0.01
    prior_cells: float | int = 2.0
    shrinkage: float | int = 1e-4
    smoothness: float | int = 2.5
    start_classes: int = 96
    start_radius: float | int = 0.1
    start_rounds: int = 6
    start_blur: float | int = 1.5
    finished_starts: int = 4
    finishing_rounds: int = 3
    most_textures: int = 5
    second_class_gain: float | int = 0.6
    further_class_gain: float | int = 0.4
    opening_pairs: int = 4
    memory: float | int = 0.45
    learning_rate: float | int = 0.3
    surprise: float | int = 6.0
    still_share: float | int = 0.3
    newcomer_gain: float | int = 0.33
    example_share: float | int = 0.3
    known_weight: float | int = 0.3
    known_cost: float | int = 50.0
    still_cost: float | int = 8.0
    misfit_weight: float | int = 2.0
    misfit_scale: float | int = 0.01
    known_class_gain: float | int = 0.003
    renaming_gain: float | int = 0.02
    known_drift: float | int = 0.1

    def __post_init__(self) -> None:
        weights = [c.weight for c in self.channels if c.covariates is None]
        if not weights or not all(0 < c.weight < math.inf for c in self.channels):
            raise DataError(
                "every channel needs a positive weight, and one must need no covariates"
            )
        _require(self, "cell_side most_cells most_textures opening_pairs", 1.0)
        _require(
            self, "start_classes start_rounds finished_starts finishing_rounds", 1.0
        )
        _require(self, "cell_sites scale_freedom prior_cells start_blur", _POSITIVE)
        _require(self, "misfit_scale", _POSITIVE)
        _require(self, "atom_weight shrinkage smoothness surprise known_weight", 0.0)
        _require(self, "second_class_gain further_class_gain newcomer_gain", 0.0)
        _require(self, "known_cost still_cost misfit_weight known_class_gain", 0.0)
        _require(self, "renaming_gain known_drift", 0.0)
        _require(self, "least_share", _POSITIVE, 0.5)
        _require(self, "start_radius memory learning_rate", 0.0, 1.0)
        _require(self, "still_share example_share", 0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class Energy:
    """The settings of the pixel-by-pixel segmentation. Pass one as `preset` to use it.

    Attributes:
        form: "conditional" scores each site given its observed neighbours. "joint" uses
            each class's potentials with its true log Z per site. "published" replaces
            that by −log P(x = 0), as the paper does; the error differs between classes,
            so one often takes the whole map.
        smoothness: γ, what two neighbouring sites gain by agreeing.
        block: Start as the paper does, by clustering the marginal laws of blocks of
            this side. With None, start from the default search on cells.
        pruning: A block starts undecided if it is further from its cluster's medoid
            than this share of the cluster's diameter.
        rounds: The most rounds of fitting and labelling on the first map.
        most_cost: In the conditional form, no class costs a site more than this many
            nats above the best class.
        marginal_weight: How much a class's share of zeros counts in that form.
        fewest_sites: A class with fewer sites keeps its model.
        ridge: The penalty of the classes' fits; see `inference.fit`.
    """

    form: str = "conditional"
    smoothness: float | int = 0.5
    block: int | None = None
    pruning: float | int = dataclasses.field(default=0.3, repr=False, kw_only=True)
    rounds: int = dataclasses.field(default=3, repr=False, kw_only=True)
    most_cost: float | int = dataclasses.field(default=8.0, repr=False, kw_only=True)
    marginal_weight: float | int = dataclasses.field(
        default=0.2, repr=False, kw_only=True
    )
    fewest_sites: int = dataclasses.field(default=30, repr=False, kw_only=True)
    ridge: float | int = dataclasses.field(default=0.1, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        forms = ("conditional", "joint", "published")
        if self.form not in forms or not 0 <= self.smoothness < math.inf:
            raise DataError(
                "form is 'conditional', 'joint' or 'published', and smoothness ≥ 0: "
                f"{self}"
            )
        _require(self, "rounds fewest_sites", 1.0)
        _require(self, "pruning most_cost marginal_weight ridge", 0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChangeSettings:
    """The constants of change detection. Pass one as `preset` to vary them.

    Attributes:
        window: How many pairs on each side of a possible change are compared.
        fewest_pairs: A change needs at least this many pairs on each side.
        narrow_window: A step must also show between this many pairs on each side, which
            a slow drift does not.
        lookahead: Among this many pairs, the highest score stands for a change.
        longest_repeat: More repeats than this are a scene at rest, and not a change of
            frame rate.
        spread_floor: Added to the spread of each entry of the descriptors.
        top_share: The score is the mean over this share of entries that moved most.
        threshold: The least score of a change.
        over_usual: A change must also exceed this many times the clip's median score.
        usual_pairs: That median is of the scores of up to this many pairs.
        fewest_usual: It applies once there are this many. The scene's usual level of
            activity, which is the log of a typical frame difference, is of as many.
        least_contrast: A step must move the blocks' levels by this much more than they
            vary, which the camera's motion, exposure and noise do not.
        recent_pairs: A gradual event is one in the median level of this many pairs.
        least_drift: That must leave the usual level by this much.
        drift_over_spread: And by this many of its median absolute deviations.
        quiet_pairs: A local event is in blocks that were quiet for this many pairs.
        lasting_pairs: They must then stir for this many, which passers-by do not.
        least_stirring: Their level must rise by this much.
        fewest_blocks: And there must be this many.
    """

    window: int = 6
    fewest_pairs: int = 4
    narrow_window: int = 3
    lookahead: int = 4
    longest_repeat: int = 5
    spread_floor: float | int = 0.02
    top_share: float | int = 0.05
    threshold: float | int = 5.6
    over_usual: float | int = 2.5
    usual_pairs: int = 250
    fewest_usual: int = 20
    least_contrast: float | int = 0.15
    recent_pairs: int = 9
    least_drift: float | int = 0.6
    drift_over_spread: float | int = 4.0
    quiet_pairs: int = 40
    lasting_pairs: int = 30
    least_stirring: float | int = 1.2
    fewest_blocks: int = 3

    def __post_init__(self) -> None:
        _require(self, "window", 2.0)
        _require(self, "fewest_pairs", 2.0, float(self.window))
        _require(self, "narrow_window lookahead usual_pairs fewest_usual", 1.0)
        _require(self, "longest_repeat threshold over_usual", 0.0)
        _require(self, "recent_pairs quiet_pairs lasting_pairs fewest_blocks", 1.0)
        _require(self, "least_contrast drift_over_spread", 0.0)
        _require(self, "spread_floor least_drift least_stirring", _POSITIVE)
        _require(self, "top_share", _POSITIVE, 1.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecognitionSettings:
    """The constants of recognition. A saved recogniser does not record them.

    Attributes:
        directions: How many principal directions of its variation a clip keeps.
        clip_weight: The weight of the scatter between the clips of a class, against
            that within a clip.
        overall_share: The share of each entry's variance over all clips that is added
            to its variance within classes.
        variance_floor: What is added to that besides.
        nearest_share: The share of the distance to a class that is the distance to its
            nearest clip. The rest is the distance to its mean.
        rival_share: A clip is known within this share of the median distance from a
            training clip to the nearest other class.
        own_quantile: It is also known within `own_margin` times this quantile of the
            training clips' distances to the rest of their own class.
        own_margin: See `own_quantile`.
        calibration_clips: Both are measured on up to this many clips of each class.
        contrast_ratio: A clip is known, however far off, if its nearest class is within
            this share of its mean distance to the next ones.
        rivals: How many those are.
        lone_ratio: With one clip a class, the share of the distance to the next alone.
    """

    directions: int = 16
    clip_weight: float | int = 6.0
    overall_share: float | int = 0.1
    variance_floor: float | int = 1e-5
    nearest_share: float | int = 1 / 3
    rival_share: float | int = 0.7
    own_quantile: float | int = 0.9
    own_margin: float | int = 1.2
    calibration_clips: int = 20
    contrast_ratio: float | int = 0.89
    rivals: int = 4
    lone_ratio: float | int = 0.8


RECOGNITION = RecognitionSettings()
