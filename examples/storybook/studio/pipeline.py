"""The stages of a book. Progress lives in local variables: there is no code to save or load it."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from hibernal import inside

from studio.answers import MAX_PAGES, Figure, Kind, Plan, Scene, Story
from studio.layout import Page, lay_out, unprintable
from studio.model import Model
from studio.paint import paint

BOOK = Path("/book")

ADAPT = "Retell this text for children of six, in its own language and in at most 600 words."
PLAN = f"Split this story into at most {MAX_PAGES} pages of a picture book. Keep every word."
ILLUSTRATE = "Choose the scene that best illustrates this page of a picture book."


def finish_step(name: str, **details: object) -> None:
    """After a crash, the actor comes back in the last call of this function that it completed."""
    inside.emit(details, type=name)
    if inside.checkpoint().restored:
        inside.emit({}, type="resumed")


def make_book(order: Mapping[str, str]) -> None:
    model = Model(order["model_url"], order["model"])
    title, credit = order["title"], order["credit"]
    BOOK.mkdir(exist_ok=True)
    inside.emit({"title": title}, type="started")

    story = model.ask(ADAPT, order["text"], Story)
    finish_step("adapted", words=len(story.text.split()))

    plan = model.ask(PLAN, story.text, Plan)
    finish_step("planned", pages=len(plan.pages))

    pages = []
    cast: Counter[Kind] = Counter()
    for number, text in enumerate(plan.pages, start=1):
        scene = model.ask(ILLUSTRATE, text, Scene)
        cast.update(figure.kind for figure in scene.figures)
        pages.append(Page(text, paint(scene, text, BOOK / f"{number}.jpg")))
        finish_step("illustrated", page=number, text=text)

    heroes = [Figure(kind=kind, asleep=False) for kind, _ in cast.most_common(2)]
    cover = paint(Scene(time="morning", place="forest", figures=heroes), title, BOOK / "cover.jpg")
    lay_out(BOOK / "book.pdf", Page(title, cover), credit, pages, made_by=order["made_by"])
    # The checkpoint comes first here, so that a book which is said to be done can never be lost.
    inside.checkpoint()
    inside.emit({"unprintable": unprintable(title, credit, *plan.pages)}, type="done")
