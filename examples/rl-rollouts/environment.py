"""Runs in the actor: a tour of cities to shorten. It is in memory alone, and each fork has its own."""

import json
import math
import random
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

CITIES, STEPS = 200, 10_000

# What a real environment would take minutes over. It is done once, before the first fork.
chance = random.Random(0)
places = [(chance.random(), chance.random()) for _ in range(CITIES)]
distance = [[math.dist(a, b) for b in places] for a in places]
tour = list(range(CITIES))


def reward() -> float:
    return -sum(distance[tour[at - 1]][tour[at]] for at in range(CITIES))


def roll_out(seed: str, temperature: float) -> None:
    """The policy reverses stretches of the tour. The hotter it is, the more bad moves it takes."""
    chance.seed(seed)
    for _ in range(STEPS):
        start, end = sorted(chance.sample(range(1, CITIES), 2))
        a, b, c, d = tour[start - 1], tour[start], tour[end - 1], tour[end]
        gain = distance[a][b] + distance[c][d] - distance[a][c] - distance[b][d]
        if gain > 0 or chance.random() < math.exp(gain / temperature):
            tour[start:end] = reversed(tour[start:end])


class Request(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        # Read now and not at start-up, since each fork has parameters of its own.
        parameters = json.loads(Path("/.hibernal/actor/parameters.json").read_text())
        before = reward()
        roll_out(parameters["seed"], float(parameters["temperature"]))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"before": before, "reward": reward()}).encode())


server = HTTPServer(("0.0.0.0", 80), Request)
print("ready", flush=True)
server.serve_forever()
