"""Writing small clips in the ways that people store them."""

from fractions import Fraction

import av
import numpy as np


def write_video(
    path,
    frames,
    codec="libx264",
    pixels="yuv420p",
    times=None,
    options=None,
    muxer=None,
    **settings,
):
    """Grey uint8 frames, nearly losslessly unless `options` say otherwise. `times` count 25ths of a second."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(
            codec, rate=25, options={"crf": "1"} if options is None else options
        )
        codec_context = stream.codec_context
        codec_context.height, codec_context.width = frames[0].shape
        codec_context.pix_fmt, codec_context.bit_rate = pixels, 4_000_000
        if rotation := settings.pop("rotation", 0):
            stream.set_display_rotation(rotation)
        for name, value in settings.items():
            setattr(codec_context, name, value)
        for t, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(
                np.repeat(picture[..., None], 3, -1), "rgb24"
            )
            frame = frame.reformat(
                format=pixels, dst_color_range=settings.get("color_range", 1)
            )
            frame.pts, frame.time_base = (
                t if times is None else times[t],
                Fraction(1, 25),
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_audio(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(
            np.zeros((1, 8192), np.float32), "fltp", "mono"
        )
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode(None))
    return path


def cut_short(path, share=0.6):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    return path
