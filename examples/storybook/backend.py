"""The web back end. It keeps no state: a book is an actor, its progress is that actor's events, and its
pictures and PDF are that actor's files. So any replica can serve any request."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import hibernal
from fastapi import Depends, FastAPI, Header, Request, Response
from fastapi import Path as InPath
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

REPLICA = os.environ["REPLICA"]
MODEL_URL, MODEL = os.environ["MODEL_URL"], os.environ["MODEL"]
MADE_BY = (
    "Made with a local stand-in, not a real model: it keeps the words and picks scenes by keyword."
    if MODEL == "stand-in"
    else f"Adapted by the model {MODEL}, which also chose the scenes."
)
MAX_FILE_BYTES = 32 << 20


@asynccontextmanager
async def connect(app: FastAPI) -> AsyncIterator[None]:
    async with hibernal.AsyncClient(atespace="storybook") as app.state.client:
        yield


app = FastAPI(title="Storybook", lifespan=connect, openapi_url=None)


async def the_client(request: Request) -> hibernal.AsyncClient:
    client: hibernal.AsyncClient = request.app.state.client
    return client


Client = Annotated[hibernal.AsyncClient, Depends(the_client)]


async def the_book(
    client: Client, name: Annotated[str, InPath(pattern="^book-[0-9a-f]{16}$")]
) -> hibernal.AsyncActor:
    return await client.get(name)


Book = Annotated[hibernal.AsyncActor, Depends(the_book)]


class Order(BaseModel, str_strip_whitespace=True):
    title: str = Field(min_length=1, max_length=100)
    credit: str = Field("", max_length=200)
    text: str = Field(min_length=1, max_length=12_000)


@app.exception_handler(hibernal.HibernalError)
async def explain(_: Request, error: hibernal.HibernalError) -> Response:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, hibernal.NotFound) else 503)


@app.get("/api/about")
async def about() -> dict[str, str]:
    return {"made_by": MADE_BY}


@app.post("/api/books", status_code=201)
async def order_book(client: Client, order: Order) -> dict[str, str]:
    book = await client.launch(
        f"book-{secrets.token_hex(8)}",
        template="studio",
        parameters=order.model_dump() | {"model_url": MODEL_URL, "model": MODEL, "made_by": MADE_BY},
        # The one host that the actor may reach. This back end does not know the key either, only its name.
        secrets=[hibernal.Inject("model-key", urlsplit(MODEL_URL).netloc)],
    )
    return {"name": book.name}


@app.get("/api/books/{name}/events", response_class=EventSourceResponse)
async def follow_book(
    book: Book, last_event_id: Annotated[int, Header(ge=0, lt=1 << 63)] = 0
) -> AsyncIterator[ServerSentEvent]:
    # This one has no id, so it leaves the browser's place in the stream alone.
    yield ServerSentEvent(event="replica", data=REPLICA, retry=500)
    async with aclosing(book.events(after=last_event_id, follow=True)) as events:
        async for event in events:
            yield ServerSentEvent(id=str(event.id), event=event.type, raw_data=event.data)


@app.get("/api/books/{name}/pictures/{page}")
async def picture(book: Book, page: int) -> Response:
    return await file_of(book, f"{page}.jpg", "image/jpeg")


@app.get("/api/books/{name}/pdf")
async def pdf(book: Book) -> Response:
    return await file_of(book, "book.pdf", "application/pdf")


async def file_of(book: hibernal.AsyncActor, name: str, media_type: str) -> Response:
    """Wakes the actor, if it has been suspended."""
    return Response(await book.files.read(f"/book/{name}", length=MAX_FILE_BYTES), media_type=media_type)


app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
