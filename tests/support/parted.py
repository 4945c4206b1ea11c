"""Small documents and clips."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def text(words, size=24, x=20, y=100):
    """A page's content that shows these words."""
    return f"BT /F {size} Tf {x} {y} Td ({words}) Tj ET"


def pdf(pages, size=(288, 144), page_keys="", encrypted=False):
    """Each page is its content, a JPEG that fills it, or None for one that is lost."""
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"", b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]

    def add(keys, stream=None):
        body = f"<<{keys}>>" if stream is None else f"<<{keys}/Length {len(stream)}>>stream\n"
        objects.append(body.encode() + (b"" if stream is None else stream + b"\nendstream"))
        return f"{len(objects)} 0 R"

    kids = []
    for page in pages:
        resources = "/Font<</F 3 0 R>>"
        if isinstance(page, bytes):
            width, height = Image.open(io.BytesIO(page)).size
            keys = f"/Subtype/Image/Width {width}/Height {height}/ColorSpace/DeviceRGB/BitsPerComponent 8"
            resources = f"/XObject<</I {add(keys + '/Filter/DCTDecode', page)}>>"
            page = f"{size[0]} 0 0 {size[1]} 0 0 cm /I Do"
        if page is None:
            kids.append("999999 0 R")
            continue
        keys = f"/Type/Page/Parent 2 0 R/MediaBox[0 0 {size[0]} {size[1]}]/Resources<<{resources}>>{page_keys}"
        kids.append(add(f"{keys}/Contents {add('', page.encode('latin-1'))}"))
    objects[1] = f"<</Type/Pages/Count {len(kids)}/Kids[{' '.join(kids)}]>>".encode()
    lock = f"/Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>"
    trailer = f"/Encrypt {add(lock)}/ID[<00><00>]" if encrypted else ""
    file, table = io.BytesIO(), f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    file.write(b"%PDF-1.4\n")
    for number, body in enumerate(objects, 1):
        table += f"{file.tell():010d} 00000 n \n"
        file.write(b"%d 0 obj\n%b\nendobj\n" % (number, body))
    file.write(
        f"{table}trailer<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{file.tell()}\n%%EOF\n".encode()
    )
    return file.getvalue()


def tiff(pictures, **options):
    first, *rest = (Image.fromarray(each) if isinstance(each, np.ndarray) else each for each in pictures)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest, **options)
    return file.getvalue()


def numbered(number, width=64, height=48):
    """A frame whose eight stripes spell its number in binary."""
    bits = (number >> np.arange(8) & 1).astype(np.uint8) * 255
    return np.ascontiguousarray(np.broadcast_to(bits.repeat(width // 8)[None, :, None], (height, width, 3)))


def number_of(frame):
    width = frame.shape[1]
    return sum(int(frame[:, (2 * bit + 1) * width // 16].mean() > 128) << bit for bit in range(8))


def write_clip(path, frames, rate=10, times=None, rotation=0, mirrored=False, options=None, **codec_options):
    """`times` are in milliseconds. The path's ending chooses the container."""
    path.parent.mkdir(parents=True, exist_ok=True)
    codec, quick = ("libvpx-vp9", {"cpu-used": "8"}) if path.suffix == ".webm" else ("libx264", {"preset": "veryfast"})
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, rate, {"g": "12", **quick, **codec_options})
        stream.codec_context.time_base = Fraction(1, 1000 if times else rate)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for at, pixels in enumerate(frames):
            if not at:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = times[at] if times else at
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
