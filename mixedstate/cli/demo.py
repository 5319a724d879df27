"""`mixedstate demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixedstate.cli import options, outputs, runtime

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mixedstate.arrays import Host

Figure = Annotated[Path, typer.Option("--output", "-o", help="The figure.")]

_SCENE_FRAMES = 25
# The figure's second row shows these frames of the scene.
_SHOWN_FRAMES = (0, 8, 16, 23)


def demo(
    output: Figure = Path("mixedstate-demo.png"),
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Render a synthetic clip, fit it, simulate from the fit, and follow a moving
    texture.

    Example: mixedstate demo -o demo.png
    """
    import numpy as np

    from mixedstate.models import motion_texture

    outputs.claim([], overwrite, figure=output)

    clip = motion_texture.render("waves", seed=seed)
    fitted = motion_texture.fit_clip(clip)
    runtime.show(fitted)

    scene, truth = motion_texture.render_scene(frames=_SCENE_FRAMES, seed=seed)
    labels = motion_texture.segment(scene, n_textures=2, seed=seed).labels
    error_rate = np.mean(labels != truth)
    runtime.show(
        "\nA disc of leaves drifts over the waves: "
        f"{error_rate:.1%} of pixels are mislabelled."
    )

    first_map = motion_texture.normal_flow(clip[:2])[0]
    with outputs.figure(output, rows=2, columns=4, size=(3.8, 2.8)) as axes:
        outputs.draw_fit(axes[:4], clip[0], first_map, fitted.model, seed)
        _draw_segmentation(axes[4:], scene, labels, truth)
    runtime.tell(f"Saved {output}")


def _draw_segmentation(
    axes: "list[Axes]", scene: "Host", labels: "Host", truth: "Host"
) -> None:
    """Draw the labels of a few frames, each with the true boundary."""
    from mixedstate import plot

    for ax, t in zip(axes, _SHOWN_FRAMES):
        plot.overlay(scene[t], labels[t], ax)
        ax.set_title(f"Textures found in frame {t}")
        ax.contour(truth[t], [0.5], colors="white", linewidths=0.8, linestyles="dashed")
    axes[0].set_xlabel("dashed: the true boundary")
