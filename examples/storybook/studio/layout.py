"""Sets a book as a PDF: a cover, a page for each picture, and a last page that says how it was made."""

from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from reportlab import rl_config
from reportlab.lib.enums import TA_CENTER
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph

WIDTH, HEIGHT, MARGIN = 720, 560, 56
PICTURE_BOTTOM = HEIGHT - WIDTH // 2
# A page with more would be too small to read, so its lines are run together.
MAX_LINES = 16
PAPER, INK, FADED, COVER = "#fffaf0", "#33283a", "#857a80", "#2f4a4a"

# Spelling the pictures out in ASCII is slow, and makes them a quarter larger.
rl_config.useA85 = False
FONT = TTFont("Book", "/usr/share/fonts/truetype/dejavu/DejaVuSerif.ttf")
pdfmetrics.registerFont(FONT)


class Page(NamedTuple):
    text: str
    picture: Path


def unprintable(*texts: str) -> str:
    """The characters that the font lacks. The PDF has U+FFFD in their place."""
    characters = {character for text in texts for character in text if not character.isspace()}
    return "".join(sorted(it for it in characters if ord(it) not in FONT.face.charToGlyph))


def lay_out(file: Path, cover: Page, credit: str, pages: list[Page], made_by: str) -> None:
    canvas = Canvas(str(file), pagesize=(WIDTH, HEIGHT), initialFontName=FONT.fontName)
    canvas.setTitle(cover.text)

    begin_page(canvas, COVER, cover.picture)
    write(canvas, cover.text, size=38, colour=PAPER, bottom=80, top=180)
    write(canvas, credit, size=12, colour="#c9d8cc", bottom=36, top=80)
    canvas.showPage()

    for number, page in enumerate(pages, start=1):
        begin_page(canvas, PAPER, page.picture)
        write(canvas, page.text, size=17, colour=INK, bottom=40, top=PICTURE_BOTTOM - 16)
        write(canvas, str(number), size=9, colour=FADED, bottom=14, top=34)
        canvas.showPage()

    begin_page(canvas, PAPER)
    write(canvas, "The End", size=34, colour=INK, bottom=240, top=360)
    write(canvas, f"{credit}\n{made_by}", size=10, colour=FADED, bottom=40, top=130)
    canvas.save()


def begin_page(canvas: Canvas, colour: str, picture: Path | None = None) -> None:
    canvas.setFillColor(colour)
    canvas.rect(0, 0, WIDTH, HEIGHT, stroke=0, fill=1)
    if picture:
        canvas.drawImage(str(picture), 0, PICTURE_BOTTOM, WIDTH, HEIGHT - PICTURE_BOTTOM)


def write(canvas: Canvas, text: str, size: float, colour: str, bottom: float, top: float) -> None:
    """Centres text between two heights, in smaller type if it would not fit."""
    text = text.translate({ord(it): "\ufffd" for it in unprintable(text)})
    # A Paragraph reads markup, which can name files and URLs.
    lines = escape(text.strip()).splitlines()
    markup = ("<br/>" if len(lines) <= MAX_LINES else " ").join(lines)
    while True:
        style = ParagraphStyle(
            "",
            fontName=FONT.fontName,
            fontSize=size,
            leading=size * 1.45,
            textColor=colour,
            alignment=TA_CENTER,
        )
        paragraph = Paragraph(markup, style)
        _, height = paragraph.wrap(WIDTH - 2 * MARGIN, top - bottom)
        if height <= top - bottom:
            paragraph.drawOn(canvas, MARGIN, (bottom + top - height) / 2)
            return
        size *= 0.94
