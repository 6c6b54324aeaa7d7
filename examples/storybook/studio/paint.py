"""Paints the scene that the model chose, as cut paper."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps

from studio.answers import Figure, Scene
from studio.figures import CREAM, FIGURES, INK, PINK, Eye, Oval, Polygon, Shape, box

WIDTH, HEIGHT = 1200, 600
# Pillow does not smooth edges, so this paints large and then shrinks.
OVERSIZE = 2


class Light(NamedTuple):
    zenith: str
    horizon: str
    sun: str
    sun_height: int
    far: str
    middle: str
    near: str
    leaves: str


LIGHTS = {
    "morning": Light("#a9d6e8", "#fdebc8", "#ffd479", 440, "#b4d2ae", "#98c184", "#7fb069", "#4f8f62"),
    "noon": Light("#6fbbe4", "#e2f4f4", "#ffdf6b", 510, "#a5cfa6", "#8cc071", "#74ac58", "#3f8553"),
    "evening": Light("#8a74b0", "#ffc58a", "#fff0b8", 350, "#b99a8e", "#92966c", "#73895a", "#48664f"),
    "night": Light("#161c44", "#4a5590", "#fdf3cf", 490, "#3c4f76", "#35586a", "#3c6862", "#24434c"),
}


@dataclass(frozen=True)
class Brush:
    """Draws shapes about an origin, which is measured from the picture's bottom left."""

    canvas: ImageDraw.ImageDraw
    x: float = 0
    y: float = 0
    scale: float = 1

    def at(self, x: float, y: float, scale: float = 1) -> "Brush":
        return Brush(self.canvas, x, y, scale)

    def draw(self, *shapes: Shape, asleep: bool = False) -> None:
        for shape in shapes:
            match shape:
                case Polygon(colour, corners):
                    self.canvas.polygon([self._pixel(*corner) for corner in corners], colour)
                case Oval(colour):
                    self.draw(Polygon(colour, outline(shape)))
                case Eye(x, y, radius) if asleep:
                    self.line(INK, 1.2, outline(Oval(INK, x, y, radius * 1.4, radius))[24:])
                case Eye(x, y, radius):
                    glint = radius / 3
                    self.draw(
                        Oval(INK, x, y, radius, radius), Oval(CREAM, x + glint, y + glint, glint, glint)
                    )

    def line(self, colour: str, width: float, points: list[tuple[float, float]]) -> None:
        pixels = [self._pixel(*point) for point in points]
        self.canvas.line(pixels, colour, round(width * self.scale * OVERSIZE), joint="curve")

    def _pixel(self, x: float, y: float) -> tuple[float, float]:
        return (self.x + x * self.scale) * OVERSIZE, (HEIGHT - self.y - y * self.scale) * OVERSIZE


def outline(oval: Oval) -> list[tuple[float, float]]:
    turn = complex(math.cos(math.radians(oval.degrees)), math.sin(math.radians(oval.degrees)))
    angles = (math.tau * step / 48 for step in range(49))
    points = (
        complex(oval.half_width * math.cos(it), oval.half_height * math.sin(it)) * turn for it in angles
    )
    return [(oval.x + point.real, oval.y + point.imag) for point in points]


def paint(scene: Scene, seed: str, file: Path) -> Path:
    chance, light = random.Random(seed), LIGHTS[scene.time]
    fade = Image.linear_gradient("L").point(lambda level: min(255, level * 1.7))
    sky = ImageOps.colorize(fade, light.zenith, light.horizon)
    picture = sky.resize((WIDTH * OVERSIZE, HEIGHT * OVERSIZE), Image.Resampling.BILINEAR)
    brush = Brush(ImageDraw.Draw(picture, "RGBA"))
    paint_sky(brush, chance, light, starry=scene.time == "night")
    paint_land(brush, chance, light, scene.place)
    for place, figure in enumerate(scene.figures, start=1):
        x = 1.1 * WIDTH * place / (len(scene.figures) + 1) - 0.06 * WIDTH
        paint_figure(brush.at(x, chance.uniform(55, 80), 2.4), figure)
    picture.reduce(OVERSIZE).save(file, quality=88)
    return file


def paint_sky(brush: Brush, chance: random.Random, light: Light, starry: bool) -> None:
    for _ in range(70 if starry else 0):
        size = chance.uniform(1, 2.6)
        brush.draw(Oval(CREAM, chance.uniform(0, WIDTH), chance.uniform(300, HEIGHT), size, size))
    sun = brush.at(chance.choice([170, 1030]), light.sun_height)
    sun.draw(*(Oval(light.sun + "38", 0, 0, halo, halo) for halo in (88, 68)), Oval(light.sun, 0, 0, 50, 50))
    for x in () if starry else (360, 620, 850):
        cloud = brush.at(x + chance.uniform(-40, 40), chance.uniform(440, 545), chance.uniform(0.6, 1.1))
        cloud.draw(Oval(CREAM, 0, 0, 78, 17), Oval(CREAM, -22, 16, 30, 24), Oval(CREAM, 18, 20, 35, 31))


def paint_land(brush: Brush, chance: random.Random, light: Light, place: str) -> None:
    def hill(colour: str, height: float, swell: float) -> None:
        phase, length = chance.uniform(0, math.tau), chance.uniform(150, 230)
        ridge = [(float(x), height + swell * math.sin(phase + x / length)) for x in range(0, WIDTH + 1, 8)]
        brush.draw(Polygon(colour, [(0, -1), *ridge, (WIDTH, -1)]))

    if place == "shore":
        for colour, height in (("#5b9fc4", 310), ("#4a8db8", 260), ("#6db1cf", 215)):
            hill(colour, height, 4)
        hill("#e9d29c", 160, 12)
        return
    hill(light.far, 305, 36)
    hill(light.middle, 245, 20)
    for x in range(30, WIDTH, 95) if place == "forest" else (70, 160, 1120):
        tree = brush.at(x + chance.uniform(-25, 25), chance.uniform(195, 220), chance.uniform(0.8, 1.4))
        tree.draw(box("#6b4f3f", -6, 0, 6, 70))
        tree.draw(*(Oval(light.leaves, x, y, 36, 34) for x, y in ((-22, 78), (22, 80), (0, 112))))
        tree.draw(Oval("#ffffff18", -8, 116, 20, 18))
    hill(light.near, 165, 14)
    for _ in range(40):
        flower = brush.at(chance.uniform(0, WIDTH), chance.uniform(5, 135), chance.uniform(0.7, 1.2))
        flower.line(light.leaves, 2, [(0, 0), (0, 14)])
        flower.draw(
            Oval(chance.choice([CREAM, PINK, "#f3c55b"]), 0, 17, 6, 5.5), Oval("#e08a3c", 0, 17, 2, 2)
        )


def paint_figure(brush: Brush, figure: Figure) -> None:
    brush.draw(Oval("#00000026", 0, 0, 46, 5), *FIGURES[figure.kind], asleep=figure.asleep)
    for x, y, size in ((46, 84, 5), (56, 94, 7), (68, 107, 9)) if figure.asleep else ():
        brush.line(CREAM, 1.6, [(x, y + size), (x + size, y + size), (x, y), (x + size, y)])
