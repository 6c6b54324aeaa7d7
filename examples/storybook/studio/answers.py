"""What the model is asked for. Each class gives the JSON schema that is sent, and checks the reply."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

MAX_PAGES = 24

Kind = Literal["hare", "tortoise", "fox", "owl", "mouse", "cat", "child", "house", "flag"]


class Answer(BaseModel, extra="forbid"):
    pass


class Story(Answer):
    text: str = Field(min_length=1, max_length=20_000)


class Plan(Answer):
    pages: list[Annotated[str, Field(min_length=1, max_length=4_000)]] = Field(
        min_length=1, max_length=MAX_PAGES
    )


class Figure(Answer):
    kind: Kind
    asleep: bool


class Scene(Answer):
    time: Literal["morning", "noon", "evening", "night"]
    place: Literal["meadow", "forest", "shore"]
    figures: list[Figure] = Field(max_length=4, description="From left to right")
