"""Small clips and fields, and writing them in the ways that people store them."""

from fractions import Fraction

import av
import numpy as np


def rain(shape, gaps=0.05, seed=0):
    """Tenths of a millimetre, half of them dry, with a share of `gaps` as NaN."""
    random = np.random.default_rng(seed)
    amounts = np.round(random.exponential(2, shape) + 0.1, 1)
    field = np.where(random.random(shape) < 0.5, 0, amounts)
    return np.where(random.random(shape) < gaps, np.nan, field)


def write_video(
    path,
    frames,
    codec="libx264",
    pixels="yuv420p",
    times=None,
    options=None,
    muxer=None,
    rotation=0,
    **settings,
):
    """Write grey uint8 frames at 25 a second, and return the path.

    Args:
        path: Where to write.
        frames: The frames.
        codec: The encoder's name.
        pixels: The pixel format.
        times: The time of each frame, in 25ths of a second.
        options: The encoder's options. By default it is nearly lossless.
        muxer: The container's options.
        rotation: How many degrees a player is to turn the picture.
        **settings: Attributes to set on the codec's context.
    """
    if times is None:
        times = range(len(frames))
    if options is None:
        options = {"crf": "1"}
    colour_range = settings.get("color_range", 1)

    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=25, options=options)
        context = stream.codec_context
        context.height, context.width = frames[0].shape
        context.pix_fmt = pixels
        context.bit_rate = 4_000_000
        if rotation:
            stream.set_display_rotation(rotation)
        for name, value in settings.items():
            setattr(context, name, value)

        for time, picture in zip(times, frames, strict=True):
            rgb = np.repeat(picture[..., None], 3, axis=-1)
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame = frame.reformat(format=pixels, dst_color_range=colour_range)
            frame.pts = time
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_audio(path):
    """Write a second of silence, with no video."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        samples = np.zeros((1, 8192), np.float32)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def cut_short(path, share=0.6):
    """Keep only the first part of a file, as an interrupted copy would."""
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    return path
