"""`mixedstate demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixedstate.cli import options, outputs, runtime

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mixedstate.arrays import Host

Figure = Annotated[Path, typer.Option("--output", "-o", help="The figure.")]

_SCENE_FRAMES = 25
# The figure's last row shows these frames of the scene.
_SHOWN_FRAMES = (0, 8, 16, 23)


def demo(
    output: Figure = Path("mixedstate-demo.png"),
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Render a synthetic clip, fit two models, simulate from them, and follow a
    moving texture.

    Example: mixedstate demo -o demo.png
    """
    import numpy as np

    from mixedstate import inference, models
    from mixedstate.models import motion_texture

    outputs.claim([], overwrite, figure=output)

    clip = motion_texture.render("waves", seed=seed)
    fitted = motion_texture.fit_clip(clip)
    runtime.show(fitted)
    maps = motion_texture.normal_flow(clip)
    fits: list[inference.Fit[Any]] = [inference.fit(models.LatentField(), maps), fitted]

    scene, truth = motion_texture.render_scene(frames=_SCENE_FRAMES, seed=seed)
    labels = motion_texture.segment(scene, n_textures=2, seed=seed).labels
    error_rate = np.mean(labels != truth)
    runtime.show(
        "\nA disc of leaves drifts over the waves: "
        f"{error_rate:.1%} of pixels are mislabelled."
    )

    with outputs.figure(output, rows=3, columns=4, size=(3.8, 3.0)) as axes:
        for row, fit in enumerate(fits):
            frame_ax, *fit_axes = axes[4 * row : 4 * row + 4]
            outputs.draw_frame(frame_ax, clip[row])
            outputs.draw_fit(fit_axes, maps[row], fit, seed, outputs.MOTION_MAP)
        _draw_segmentation(axes[8:], scene, labels, truth)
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
