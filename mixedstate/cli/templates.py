"""The models that `--model` names."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from mixedstate.inference.guarantee import Engine
    from mixedstate.latent.field import LatentField
    from mixedstate.model import AutoModel

MOTION_TEXTURE = "motion-texture"
WIDE_TEXTURE = "wide-texture"
LATENT_FIELD = "latent-field"
RAINFALL = "rainfall"
NAMES = (MOTION_TEXTURE, WIDE_TEXTURE, LATENT_FIELD, RAINFALL)

Model = Annotated[
    str | None,
    Option(
        metavar="NAME|MODEL.json",
        help=f"{', '.join(NAMES)}, or a saved model. "
        f"By default {MOTION_TEXTURE} for video, and {LATENT_FIELD} for fields.",
    ),
]


def template_and_engine(
    name: str, ndim: int = 2
) -> "tuple[AutoModel | LatentField, Engine | None]":
    """A named or saved model, and the engine that suits it if not the default one."""
    from pathlib import Path

    from mixedstate import ModelError, inference, io, models

    if name == MOTION_TEXTURE:
        return models.MotionTexture(), None
    if name == WIDE_TEXTURE:
        return models.WideTexture(), inference.MaximumLikelihood()
    if name == LATENT_FIELD:
        return models.LatentField(ndim=ndim), None
    if name == RAINFALL:
        return models.Rainfall(), inference.BlockLikelihood()
    if not Path(name).suffix and not Path(name).exists():
        raise ModelError(
            f"--model is {', '.join(NAMES)} or a saved model, not {name!r}"
        )
    return io.load(name), None
