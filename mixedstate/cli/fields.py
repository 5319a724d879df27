"""`mixedstate simulate`, `compare` and `fill`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mixedstate.cli import options, outputs, runtime

if TYPE_CHECKING:
    from mixedstate.inference.fitting.result import Fit

Model = Annotated[
    str | None,
    Option(
        metavar="NAME|MODEL.json",
        help="For fields: motion-texture, rainfall, or a saved model. By default, rainfall if no value is negative.",
    ),
]
Sweeps = Annotated[
    int | None,
    Option(min=0, help="Run exactly this many sweeps; by default, until converged."),
]
_NAMES = ("motion-texture", "rainfall")


def fit_field(
    path: str, data: Any, model: str | None, seed: int, mask: Any = None
) -> "Fit":
    """Fit a named or saved model to the field from a file."""
    import jax
    import numpy as np

    from mixedstate import inference, io, models
    from mixedstate.fields import as_numbers
    from mixedstate.io.files import naming

    with naming(path):
        model = model or _NAMES[not np.any(as_numbers(data) < 0)]
        runtime.tell(
            f"Reading {path} as fields of shape {np.shape(data)}, for the model {model}"
        )
        template = (
            io.load(model)
            if model not in _NAMES
            else models.Rainfall()
            if model == "rainfall"
            else models.MotionTexture()
        )
        engine = inference.BlockLikelihood() if model == "rainfall" else None
        with runtime.progress("Fitting"):
            return inference.fit(
                template, data, mask=mask, engine=engine, key=jax.random.key(seed)
            )


def simulate(
    model: Annotated[Path, Argument(metavar="MODEL.json")],
    shape: Annotated[
        str | None,
        Option(metavar="ROWSxCOLS", help="By default the model's own, or 256x256."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Save the field: .npy, .npz, .csv or .nc."),
    ] = None,
    plot: options.Plot = None,
    sweeps: Sweeps = None,
    atom_share: Annotated[
        float | None, Option(help="Hold the share of zeros at this value.")
    ] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw a field from a saved model.

    Example: mixedstate simulate river.json --shape 240x320 -o field.npy --plot field.png
    """
    import jax
    import numpy as np

    import mixedstate as ms
    from mixedstate.io.fields import check_format
    from mixedstate.io.files import naming

    outputs.claim([model], overwrite, output, figure=plot)
    loaded = ms.io.load(model)
    sites = (
        options.whole_numbers(shape, "--shape")
        if shape
        else loaded.shape or (256,) * loaded.graph.ndim
    )
    if output:
        check_format(output, len(sites + loaded.family.event_shape))
    with naming(model), runtime.progress("Sampling"):
        field = np.asarray(
            ms.inference.sample(
                jax.random.key(seed),
                loaded,
                sites,
                sweeps=sweeps,
                atom_share=atom_share,
            )
        )
    atoms = loaded.family.codes if isinstance(loaded.family, ms.MixedState) else ()
    values = field[np.isfinite(field) & ~np.isin(field, atoms)]
    summary = [
        1 - values.size / field.size,
        *([float(values.mean()), float(values.std())] if values.size else [None] * 2),
    ]
    runtime.show(
        ms.Table(
            {
                "quantity": ["share of atoms", "mean of the rest", "sd of the rest"],
                "value": summary,
            },
            f"A field of shape {sites}",
        )
    )
    if output:
        ms.io.write_field(output, field, overwrite=overwrite)
    if plot:
        with outputs.figure(plot, 1, 1, (6, 5)) as (ax,):
            ms.plot.field(field, ax, atoms=atoms)
    if not (output or plot):
        runtime.tell("To keep the field, add -o FIELD.npy or --plot FIGURE.png")


def compare(
    first: Annotated[Path, Argument(metavar="A.json")],
    others: Annotated[list[Path], Argument(metavar="B.json...")],
    json: options.Json = False,
    seed: options.Seed = 0,
) -> None:
    """The symmetrised Kullback-Leibler divergence per site between saved models.

    Example: mixedstate compare river.json sea.json
    """
    import itertools

    import jax

    import mixedstate as ms
    from mixedstate.models.motion_texture.fitting import require_same_settings

    paths = [first, *others]
    models, settings = (
        [ms.io.load(path) for path in paths],
        [ms.io.load_measurement(path) for path in paths],
    )
    pairs = list(itertools.combinations(range(len(paths)), 2))
    for i, j in pairs:
        require_same_settings(settings[i], settings[j], f"{paths[i]} and {paths[j]}")
    with runtime.progress("Simulating"):
        found = ms.inference.divergence_matrix(jax.random.key(seed), models)
    rows = [
        (
            str(paths[i]),
            str(paths[j]),
            float(found.value[i, j]),
            float(found.stderr[i, j]),
        )
        for i, j in pairs
    ]
    table = ms.Table(dict(zip(("first", "second", "divergence", "stderr"), zip(*rows))))
    for item in table.rows() if json else [table]:
        runtime.show(item, json)


def fill(
    field: Annotated[
        Path,
        Argument(
            metavar="FIELD",
            help=".npy, .npz, CSV, NetCDF or HDF5. NaN, fill values and empty cells are gaps.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="Where to save the completed field.")
    ],
    model: Model = None,
    draws: Annotated[
        int, Option(min=1, help="More than one are saved along a new first axis.")
    ] = 1,
    sweeps: Sweeps = None,
    plot: options.Plot = None,
    variable: options.Variable = None,
    header: options.Header = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw the missing values of a field given the rest. A saved model is used as it is; a named one is fitted first.

    Example: mixedstate fill radar.nc --variable rain --model rainfall -o filled.nc
    """
    import jax
    import numpy as np

    import mixedstate as ms
    from mixedstate.io.fields import check_format
    from mixedstate.io.files import naming

    outputs.claim(runtime.flattened([field], model), overwrite, output, figure=plot)
    data = ms.io.read_field(field, variable, header=header)
    check_format(output, data.ndim + (draws > 1))
    fitted = (
        fit_field(str(field), data, model, seed).model
        if model is None or model in _NAMES
        else ms.io.load(model)
    )
    with naming(field), runtime.progress("Filling"):
        filled = ms.inference.impute(
            jax.random.key(seed), fitted, data, draws=draws, sweeps=sweeps
        )
    ms.io.write_field(
        output,
        filled if draws > 1 else filled[0],
        like=field,
        header=header,
        overwrite=overwrite,
    )
    gaps = np.isnan(np.asarray(data, float))
    runtime.tell(f"Filled {gaps.sum():,} of {gaps.size:,} values; saved {output}")
    if plot:
        before, after = (
            np.asarray(a).reshape(-1, *np.atleast_2d(gaps).shape[-2:])
            for a in (data, filled[0])
        )
        worst = np.isnan(before).sum((1, 2)).argmax()
        with outputs.figure(plot, 1, 2, (5.5, 4.5)) as axes:
            ms.plot.comparison(before[worst], after[worst], axes)[1].set_title("Filled")
