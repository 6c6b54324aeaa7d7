"""Two ways to get the assistant's next message, in the form of OpenAI's chat completions."""

import json
import os
from typing import Any

import httpx

Message = dict[str, Any]

AVERAGE = "return (ordered[middle - 1] + ordered[middle]) / 2"
BUG = "return ordered[middle]"
SCRIPT = [
    ("run_tests", {}),
    ("read_file", {"path": "stats.py"}),
    # This mends one test and breaks the other.
    ("edit_file", {"path": "stats.py", "old": BUG, "new": AVERAGE}),
    # This finds its old text only if the last edit was undone.
    (
        "edit_file",
        {"path": "stats.py", "old": BUG, "new": f"if len(ordered) % 2:\n        {BUG}\n    {AVERAGE}"},
    ),
]


def scripted_stand_in(messages: list[Message], tools: list[Message]) -> Message:
    """A STAND-IN for a model. It plays SCRIPT, whatever it is told."""
    turn = sum(message["role"] == "assistant" for message in messages)
    if turn == len(SCRIPT):
        return {"role": "assistant", "content": "That is the end of my script."}
    name, arguments = SCRIPT[turn]
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "tool_calls": [{"id": f"call-{turn}", "type": "function", "function": function}],
    }


def openai_compatible(messages: list[Message], tools: list[Message]) -> Message:
    reply = httpx.post(
        f"{os.environ['MODEL_URL'].rstrip('/')}/chat/completions",
        json={"model": os.environ["MODEL"], "messages": messages, "tools": tools},
        headers={"authorization": f"Bearer {os.environ['MODEL_API_KEY']}"},
        timeout=180,
    )
    message: Message = reply.raise_for_status().json()["choices"][0]["message"]
    return message
