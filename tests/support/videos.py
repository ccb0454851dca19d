"""Synthetic video files."""

from fractions import Fraction

import av
import numpy as np


def write_video(
    path,
    frames,
    *,
    milliseconds=None,
    rotation=0,
    is_mirrored=False,
    codec="libx264",
    pixel_format="yuv444p",
    options=None,
):
    """Encode the RGB arrays `frames`, at the times `milliseconds` or else at 25 fps."""
    with av.open(path, "w", options=options or {}) as container:
        stream = container.add_stream(codec, 25)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.cctx.pix_fmt, stream.cctx.time_base = pixel_format, Fraction(1, 1000 if milliseconds else 25)
        if rotation or is_mirrored:
            stream.set_display_rotation(rotation, hflip=is_mirrored)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = milliseconds[index] if milliseconds else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
