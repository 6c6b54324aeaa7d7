"""Cut-paper figures. Each faces right and stands on y = 0, in units of about a hundredth of its height."""

from typing import NamedTuple

from studio.answers import Kind


class Oval(NamedTuple):
    colour: str
    x: float
    y: float
    half_width: float
    half_height: float
    degrees: float = 0


class Polygon(NamedTuple):
    colour: str
    corners: list[tuple[float, float]]


class Eye(NamedTuple):
    x: float
    y: float
    radius: float = 2.6


Shape = Oval | Polygon | Eye

INK, CREAM, PINK = "#33283a", "#fff6e6", "#f2a7a0"


def box(colour: str, left: float, bottom: float, right: float, top: float) -> Polygon:
    return Polygon(colour, [(left, bottom), (right, bottom), (right, top), (left, top)])


FIGURES: dict[Kind, list[Shape]] = {
    "hare": [
        Oval(CREAM, -37, 20, 10, 10),
        Oval("#a9784f", 4, 99, 6.5, 25, 28),
        Oval("#a9784f", 21, 12, 5, 13),
        Oval("#c4925f", -4, 32, 33, 27, 32),
        Oval(CREAM, 15, 37, 10, 17, -8),
        Oval("#b58354", -14, 20, 20, 19),
        Oval("#b58354", -5, 4, 21, 5),
        Oval("#c4925f", 13, 14, 5, 15),
        Oval("#c4925f", 17, 102, 7.5, 26, 6),
        Oval(PINK, 17, 101, 3.5, 18, 6),
        Oval("#c4925f", 23, 67, 20, 16, -16),
        Oval(CREAM, 33, 60, 9, 6.5, -5),
        Oval("#d9707a", 41, 64, 3, 2.5),
        Oval(PINK, 21, 62, 4, 3),
        Eye(28, 71),
    ],
    "tortoise": [
        Polygon("#a9c46c", [(-36, 22), (-53, 12), (-34, 13)]),
        Oval("#8ba955", -12, 8, 6, 9),
        Oval("#8ba955", 27, 8, 6, 9),
        Oval("#b5cf78", 40, 26, 16, 7, 42),
        Oval("#b5cf78", 52, 39, 14, 11.5),
        Oval("#b5cf78", -25, 8, 7.5, 10),
        Oval("#b5cf78", 15, 8, 7.5, 10),
        Oval("#3f6b4a", 0, 33, 36, 25),
        *(Oval("#6f9c5c", x, y, 8, 6.5) for x, y in [(-22, 33), (-2, 32), (19, 33), (-11, 47), (10, 47)]),
        Oval("#e3bd68", 0, 17, 41, 7),
        Oval(PINK, 52, 34, 3.5, 2.5),
        Eye(57, 42),
    ],
    "fox": [
        Oval("#d4622f", -35, 27, 31, 13, -48),
        Oval(CREAM, -50, 44, 11, 8, -48),
        Oval("#e57a3c", -2, 29, 23, 30, -12),
        Oval(CREAM, 9, 38, 10, 19, -5),
        Oval("#6a3a2c", 4, 5, 7, 5.5),
        Oval("#6a3a2c", 18, 5, 7, 5.5),
        Polygon("#6a3a2c", [(11, 82), (24, 102), (27, 76)]),
        Polygon("#d4622f", [(-7, 74), (-3, 103), (13, 82)]),
        Oval("#e57a3c", 10, 70, 20, 16),
        Polygon("#e57a3c", [(20, 82), (47, 66), (16, 62)]),
        Polygon(CREAM, [(-2, 65), (46, 65.5), (20, 54), (7, 54)]),
        Oval(INK, 46, 66.5, 3.2, 2.8),
        Eye(20, 73),
    ],
    "owl": [
        box("#7b5a43", -17, 0, 17, 28),
        Oval("#c9a276", 0, 28, 17, 4),
        Polygon("#75607e", [(-21, 74), (-21, 96), (0, 82), (21, 96), (21, 74)]),
        Oval("#8d7696", 0, 59, 24, 30),
        Oval("#e6d6d0", 0, 48, 14, 17),
        Oval("#75607e", -21, 52, 6, 17, -5),
        Oval("#75607e", 21, 52, 6, 17, 5),
        *(Oval(CREAM, x, 72, 9.5, 9.5) for x in (-9, 9)),
        *(Oval("#eeb045", x, 29, 5, 2.5) for x in (-7, 7)),
        Polygon("#eeb045", [(-4, 67), (4, 67), (0, 58)]),
        Eye(-8, 72, 4),
        Eye(10, 72, 4),
    ],
    "mouse": [
        Oval(PINK, -28, 6, 17, 1.4, -14),
        Oval("#a5a0b0", -2, 15, 18, 15),
        *(Oval(PINK, x, 1.5, 5, 2) for x in (-7, 9)),
        Oval("#b4afbe", 15, 27, 14, 9.5, -14),
        Oval("#b4afbe", 5, 39, 9.5, 9.5),
        Oval(PINK, 5, 39, 6, 6),
        Oval("#d9707a", 29, 24, 2.4, 2.4),
        Eye(19, 29, 2),
    ],
    "cat": [
        Oval("#565a72", -28, 26, 5, 26, 24),
        Oval("#6a6f8a", 0, 26, 22, 27),
        Oval(CREAM, 4, 29, 10, 16),
        *(Oval(CREAM, x, 4, 7, 4.5) for x in (-5, 12)),
        Polygon("#565a72", [(-15, 66), (-14, 90), (5, 73), (23, 90), (24, 66)]),
        Oval("#7d829e", 4.5, 63, 21, 17),
        Oval(CREAM, 6, 56, 8, 5.5),
        Oval("#d9707a", 6, 59.5, 2.6, 2),
        Eye(-3, 66),
        Eye(14, 66),
    ],
    "child": [
        *(box("#8f5f42", x, 2, x + 6, 30) for x in (-10, 4)),
        *(Oval(INK, x, 3, 7, 3.5) for x in (-5, 9)),
        Oval("#b93f40", -18, 54, 4.5, 17, -26),
        Oval("#b93f40", 18, 54, 4.5, 17, 26),
        Polygon("#d9534f", [(-22, 26), (22, 26), (10, 72), (-10, 72)]),
        Oval(INK, -1, 89, 20, 19),
        Oval("#c08a62", 2, 83, 15, 14),
        Oval("#d9707a", 4, 75.5, 3.5, 1.6),
        Eye(-3, 84, 2.2),
        Eye(10, 84, 2.2),
    ],
    "house": [
        box("#a85a48", 18, 80, 30, 118),
        box(CREAM, -42, 0, 42, 72),
        Polygon("#c8644e", [(-53, 70), (53, 70), (0, 122)]),
        box("#4f7f8f", -29, 0, -6, 46),
        box("#f3c55b", 7, 26, 30, 49),
        Oval("#f3c55b", 0, 88, 7, 7),
    ],
    "flag": [
        Polygon("#d9534f", [(0, 122), (52, 104), (0, 86)]),
        box("#7b5a43", -2, 0, 2, 124),
        Oval("#f3c55b", 0, 126, 4.5, 4.5),
    ],
}
