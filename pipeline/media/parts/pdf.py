"""The pages of a PDF, through PDFium."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as raw

from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.io.keys import hash_bytes, hash_values
from pipeline.media.image.pixels import check_pixels
from pipeline.media.parts.base import Address, Found, Size

MOST_PIXELS = 25_000_000  # a larger page is drawn at a lower resolution
_PROOF_PIXELS = 1 << 17
_SCAN_BYTES = 1 / 32  # for each pixel, which a JPEG of one flat colour stays under
_POINTS_AN_INCH = 72
_BYTES_KEPT = 32 << 20  # PDFium keeps all that it has read until the document is closed
_PAGES_KEPT = 250


class Pdf:
    format = "pdf"

    def __init__(self, path: str, config: MediaConfig) -> None:
        self._path, self._config = path, config
        self._open()
        self.length = len(self._document)

    def find(self, where: float, keyed: bool) -> Found:
        with self._page(int(where)) as page:
            width, height = (side * self._config.dpi / _POINTS_AN_INCH for side in page.get_size())
            size = _with_area(width, height, min(width * height, MOST_PIXELS))
            check_pixels(*size, self._config)
            text = page.get_textpage().get_text_bounded(errors="replace").replace("\r\n", "\n").replace("\x02", "-")
            return Found((int(where),), size, self._key(page, size, text) if keyed else None, text)

    def draw(self, address: Address, size: Size) -> np.ndarray:
        with self._page(address[0]) as page:
            return self._render(page, size)

    def close(self) -> None:
        self._document.close()

    def _open(self) -> None:
        try:
            self._document = pdfium.PdfDocument(self._path)
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise RowError("encrypted", "the PDF is encrypted: save a copy that needs no password") from None
            raise RowError("undecodable", "the PDF is damaged, cut short or has no pages") from None
        self._document.init_forms()
        self._pages_read = self._bytes_read = 0

    @contextlib.contextmanager
    def _page(self, number: int) -> Iterator[pdfium.PdfPage]:
        if self._pages_read >= _PAGES_KEPT or self._bytes_read >= _BYTES_KEPT:
            self.close()
            self._open()
        self._pages_read += 1
        with contextlib.closing(self._document[number - 1]) as page:
            self._pictures = list(_pictures_of(page))
            for picture in self._pictures:
                width, height = picture.get_px_size()
                check_pixels(width, height, self._config)
                self._bytes_read += _bytes_of(picture)
            yield page

    def _key(self, page: pdfium.PdfPage, size: Size, text: str) -> str:
        """A small rendering shows the layout. The text and the pictures' own bytes hold the detail that it loses."""
        is_scan = len(self._pictures) == 1 and _is_scan(self._pictures[0])
        proof = self._render(page, _with_area(*size, _PROOF_PIXELS), raw.FPDF_RENDER_NO_SMOOTHIMAGE * is_scan)
        if self._pictures and proof.min() == 255:  # PDFium leaves out what it cannot decode
            self._pictures[0].get_bitmap()
        pictures = [hash_bytes(memoryview(picture.get_data())) for picture in self._pictures]
        return hash_values("page", size, hash_bytes(proof.data), text, pictures)

    def _render(self, page: pdfium.PdfPage, size: Size, flags: int = 0) -> np.ndarray:
        """The library's own `render` takes one scale for both sides."""
        width, height = size
        pixels = np.full((height, width, 3), 255, np.uint8)
        bitmap = raw.FPDFBitmap_CreateEx(width, height, raw.FPDFBitmap_BGR, pixels.ctypes.data, 3 * width)
        arguments = bitmap, page, 0, 0, width, height, 0, flags | raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
        raw.FPDF_RenderPageBitmap(*arguments)
        if self._document.formenv:
            raw.FPDF_FFLDraw(self._document.formenv, *arguments)
        raw.FPDFBitmap_Destroy(bitmap)
        return pixels


def _pictures_of(page: pdfium.PdfPage) -> Iterator[pdfium.PdfImage]:
    """The library's own `get_objects` wraps each of a page's thousands of objects."""
    waiting = [raw.FPDFPage_GetObject(page.raw, at) for at in range(raw.FPDFPage_CountObjects(page))]
    for item in waiting:
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_IMAGE:
            yield pdfium.PdfObject(item, page=page)
        elif kind == raw.FPDF_PAGEOBJ_FORM:
            waiting += [raw.FPDFFormObj_GetObject(item, at) for at in range(raw.FPDFFormObj_CountObjects(item))]


def _is_scan(picture: pdfium.PdfImage) -> bool:
    """Whether its detail is in its own bytes. That of a flat picture may be in a mask, which only smoothing shows."""
    filters, least = picture.get_filters(), _SCAN_BYTES * math.prod(picture.get_px_size())
    return "CCITTFaxDecode" in filters or ("DCTDecode" in filters and _bytes_of(picture) > least)


def _bytes_of(picture: pdfium.PdfImage) -> int:
    return raw.FPDFImageObj_GetImageDataRaw(picture, None, 0)


def _with_area(width: float, height: float, area: float) -> Size:
    scale = math.sqrt(area / (width * height))
    return max(1, round(width * scale)), max(1, round(height * scale))
