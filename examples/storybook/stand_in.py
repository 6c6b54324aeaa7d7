"""A STAND-IN for a model API. It is no model: it keeps the text, splits it by length, and looks for keywords.

It speaks as much of OpenAI's chat completions as the studio uses, over HTTPS, and refuses every request that
lacks $MODEL_API_KEY. For experiments, `GET /calls` lists what it has been asked, and `PUT /limit` with a
number holds back every reply after that many calls.
"""

import argparse
import contextlib
import hmac
import json
import math
import os
import re
import ssl
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FIGURES = {
    "hare": "hare|rabbit|bunny",
    "tortoise": "tortoise|turtle",
    "fox": "fox|foxes|wolf",
    "owl": "owl|crow|bird",
    "mouse": "mouse|mice|rat",
    "cat": "cat|kitten|lion",
    "child": "child|children|girl|boy",
    "house": "house|home|cottage",
    "flag": "flag|finish",
}
TIMES = {"night": "night|moon|star", "evening": "evening|sunset|dusk", "morning": "morning|dawn"}
PLACES = {"shore": "sea|river|shore|boat", "forest": "forest|wood"}


def adapt(text: str) -> object:
    """Joins the lines of prose that was wrapped, and leaves verse alone."""
    paragraphs = [it.strip().splitlines() for it in re.split(r"\n\s*\n", text.strip())]
    joined = [(" " if len(lines[0]) > 55 else "\n").join(map(str.strip, lines)) for lines in paragraphs]
    return {"text": "\n\n".join(joined)}


def plan(text: str) -> object:
    """Turns the page at a paragraph's end if it can, or else at a sentence's, or else at a word's."""
    enough = max(140, len(text) // 22)
    pages = [""]
    for word in re.findall(r"\S{1,100}\s*", text):
        pages[-1] += word
        patience = 1 if "\n\n" in word else 2 if re.search(r"[.!?]\W*$", word) else 3
        if len(pages[-1]) >= enough * patience:
            pages.append("")
    return {"pages": [page.strip() for page in pages if page]}


def illustrate(text: str) -> object:
    def mentioned(choices: dict[str, str]) -> list[str]:
        found = {name: re.search(rf"\b({words})s?\b", text, re.I) for name, words in choices.items()}
        return [name for _, name in sorted((it.start(), name) for name, it in found.items() if it)]

    def sleeps(kind: str) -> bool:
        return bool(re.search(rf"\b({FIGURES[kind]})\b[^.]*\b(asleep|slept)", text, re.I))

    return {
        "time": [*mentioned(TIMES), "noon"][0],
        "place": [*mentioned(PLACES), "meadow"][0],
        "figures": [{"kind": kind, "asleep": sleeps(kind)} for kind in mentioned(FIGURES)[:4]],
    }


ANSWERS: dict[str, Callable[[str], object]] = {"Story": adapt, "Plan": plan, "Scene": illustrate}


class StandIn(ThreadingHTTPServer):
    def __init__(self, key: str, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.authorization, self.delay = f"Bearer {key}".encode(), delay
        self.calls: list[dict[str, str]] = []
        self.limit = math.inf
        self.changed = threading.Condition()

    def answer(self, schema: str, text: str) -> object:
        with self.changed:
            self.calls.append({"schema": schema, "text": text})
            number = len(self.calls)
            self.changed.wait_for(lambda: number <= self.limit)
        time.sleep(self.delay)
        message = {"role": "assistant", "content": json.dumps(ANSWERS[schema](text))}
        return {"model": "stand-in", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}

    def set_limit(self, limit: float) -> None:
        with self.changed:
            self.limit = limit
            self.changed.notify_all()


class Request(BaseHTTPRequestHandler):
    server: StandIn

    def serve(self) -> None:
        body = self.rfile.read(min(int(self.headers.get("content-length", 0)), 1 << 20))
        if not hmac.compare_digest(self.headers.get("authorization", "").encode(), self.server.authorization):
            return self.reply(401, {"error": {"message": "The stand-in needs its key."}})
        match self.command, self.path:
            case "POST", "/v1/chat/completions":
                request = json.loads(body)
                schema = request["response_format"]["json_schema"]["name"]
                self.reply(200, self.server.answer(schema, request["messages"][-1]["content"]))
            case "GET", "/calls":
                self.reply(200, self.server.calls)
            case "PUT", "/limit":
                self.server.set_limit(float(body))
                self.reply(200, {})
            case _:
                self.reply(404, {"error": {"message": "The stand-in has no such call."}})

    do_GET = do_POST = do_PUT = serve

    def reply(self, status: int, body: object) -> None:
        data = json.dumps(body).encode()
        # The caller may have been killed while it waited.
        with contextlib.suppress(OSError):
            self.send_response_only(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("certificate", help="a PEM file with the key and the certificate")
    parser.add_argument("port_file", type=Path, help="where to write the port that it has picked")
    parser.add_argument("--delay", type=float, default=0, help="seconds before each reply")
    options = parser.parse_args()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(options.certificate)
    server = StandIn(os.environ["MODEL_API_KEY"], options.delay)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    options.port_file.write_text(str(server.server_port))
    server.serve_forever()


if __name__ == "__main__":
    main()
