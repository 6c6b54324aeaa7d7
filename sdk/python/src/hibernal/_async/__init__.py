"""The client. It is written for asyncio, and generate.py derives the blocking one from it."""

from .actor import AsyncActor as AsyncActor
from .client import AsyncClient as AsyncClient
from .process import AsyncProcess as AsyncProcess
