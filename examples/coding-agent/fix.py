"""Has a model mend the failing test in ./project. The model's tools act inside an actor."""

import argparse
import inspect
import json
import os
import re
import sys
from pathlib import Path

import hibernal
from models import Message, openai_compatible, scripted_stand_in

PROJECT = Path(__file__).with_name("project")
MAX_TURNS = 12
TASK = "A test of this project fails. Mend the code, not the test. The files are stats.py and test_stats.py."


class Tools:
    """The model is told each one's docstring. The first line of what one returns sums it up."""

    def __init__(self, actor: hibernal.Actor) -> None:
        self.actor = actor

    def run_tests(self) -> str:
        """Runs the project's tests."""
        return self.test()[1]

    def read_file(self, path: str) -> str:
        """Returns a file of the project."""
        text = self.actor.files.read_text(f"/project/{path}")
        return f"{path} has {len(text.splitlines())} lines\n{text}"

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replaces `old`, which must be in the file once. An edit that breaks a test is undone."""
        text = self.actor.files.read_text(f"/project/{path}")
        if (count := text.count(old)) != 1:
            return f"{path} has that text {count} times, not once"
        passed_before, _ = self.test()
        # This saves all of the actor, so a rollback also undoes whatever the edited code does as it runs.
        checkpoint = self.actor.checkpoint()
        self.actor.files.write(f"/project/{path}", text.replace(old, new))
        passed, report = self.test()
        if broken := passed_before - passed:
            self.actor.roll_back(checkpoint)
            return f"rolled back, as the edit broke {', '.join(sorted(broken))}\n{report}"
        return f"kept: {report}"

    def test(self) -> tuple[set[str], str]:
        """The tests that pass, and the report."""
        result = self.actor.exec("python3 -B -m unittest -v", cwd="/project", timeout="1m", max_output=20_000)
        passed = set(re.findall(r"^(\w+) \(.*\) \.\.\. ok$", result.stderr, re.MULTILINE))
        return passed, f"{'a test fails' if result.exit_code else 'all tests pass'}\n{result.stderr}"


TOOLS = ("run_tests", "read_file", "edit_file")


def describe(name: str) -> Message:
    tool = getattr(Tools, name)
    _, *parameters = inspect.signature(tool).parameters
    schema = {
        "type": "object",
        "properties": {it: {"type": "string"} for it in parameters},
        "required": parameters,
    }
    return {"type": "function", "function": {"name": name, "description": tool.__doc__, "parameters": schema}}


def use(tools: Tools, name: str, arguments: str) -> str:
    """A model's mistakes go back to the model."""
    if name not in TOOLS:
        return f"there is no tool {name}"
    try:
        return str(getattr(tools, name)(**json.loads(arguments)))
    except (hibernal.NotFound, TypeError, ValueError) as error:
        return f"error: {error}"


def converse(actor: hibernal.Actor) -> None:
    model = openai_compatible if "MODEL_URL" in os.environ else scripted_stand_in
    print(
        "model:", "a scripted stand-in, not a real one" if model is scripted_stand_in else os.environ["MODEL"]
    )
    messages: list[Message] = [{"role": "user", "content": TASK}]
    for turn in range(1, MAX_TURNS + 1):
        # It needs no CPU while the model thinks. The next tool wakes it.
        print(f"turn {turn}: the actor is {actor.suspend().state}")
        messages.append(reply := model(messages, [describe(name) for name in TOOLS]))
        if not reply.get("tool_calls"):
            print(f"  model: {reply['content']}")
            return
        for call in reply["tool_calls"]:
            name = call["function"]["name"]
            result = use(Tools(actor), name, call["function"]["arguments"])
            print(f"  {name}: {result.splitlines()[0]}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="python:3.13-slim", help="any image with python3")
    parser.add_argument("--atespace")
    options = parser.parse_args()

    with hibernal.Client(atespace=options.atespace) as client, client.launch(image=options.image) as actor:
        actor.files.upload(PROJECT, "/project")
        converse(actor)
        print(f"\n{actor.files.read_text('/project/stats.py')}")
        verdict = Tools(actor).run_tests().splitlines()[0]
    print(verdict)
    return 0 if verdict == "all tests pass" else 1


if __name__ == "__main__":
    sys.exit(main())
