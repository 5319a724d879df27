"""`mixedstate demo`."""

from pathlib import Path
from typing import Annotated

import typer

from mixedstate.cli import options, outputs, runtime


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The figure.")] = Path(
        "mixedstate-demo.png"
    ),
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Render a synthetic clip, fit it, simulate from the fit, and follow a moving texture.

    Example: mixedstate demo -o demo.png
    """
    import numpy as np

    from mixedstate import plot
    from mixedstate.models import motion_texture

    outputs.claim([], overwrite, figure=output)
    clip = motion_texture.render("waves", seed=seed)
    fitted = motion_texture.fit_clip(clip)
    runtime.show(fitted)
    scene, truth = motion_texture.render_scene(frames=25, seed=seed)
    labels = motion_texture.segment(scene, n_textures=2, seed=seed).labels
    runtime.show(
        f"\nA disc of leaves drifts over the waves: {np.mean(labels != truth):.1%} of pixels are mislabelled."
    )
    with outputs.figure(output, 2, 4, (3.8, 2.8)) as axes:
        outputs.draw_fit(
            axes[:4],
            clip[0],
            motion_texture.normal_flow(clip[:2])[0],
            fitted.model,
            seed,
        )
        for ax, t in zip(axes[4:], (0, 8, 16, 23)):
            plot.overlay(scene[t], labels[t], ax).set_title(
                f"Textures found in frame {t}"
            )
            ax.contour(
                truth[t], [0.5], colors="white", linewidths=0.8, linestyles="dashed"
            )
        axes[4].set_xlabel("dashed: the true boundary")
    runtime.tell(f"Saved {output}")
