"""A client for OpenAI's chat completions. It has no key: the egress gateway puts that in."""

import ssl
import time
from dataclasses import dataclass
from typing import TypeVar

import httpx
from pydantic import ValidationError

from studio.answers import Answer

A = TypeVar("A", bound=Answer)

PAUSES = (1, 2, 4, 8)
# The gateway ends the TLS. Its CA is in $SSL_CERT_FILE, which this reads.
TRUST = ssl.create_default_context()


class ModelError(Exception):
    pass


@dataclass(frozen=True)
class Model:
    url: str
    name: str

    def ask(self, instruction: str, text: str, answer: type[A]) -> A:
        schema = {"name": answer.__name__, "schema": answer.model_json_schema(), "strict": True}
        request = {
            "model": self.name,
            "messages": [{"role": "system", "content": instruction}, {"role": "user", "content": text}],
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        for pause in PAUSES:
            try:
                return answer.model_validate_json(self._complete(request))
            except (httpx.HTTPError, ValidationError) as error:
                print(f"trying again in {pause} s: {error}", flush=True)
                time.sleep(pause)
        return answer.model_validate_json(self._complete(request))

    def _complete(self, request: object) -> str:
        # A connection for each call, since none outlives a restore.
        reply = httpx.post(
            f"{self.url.rstrip('/')}/chat/completions",
            json=request,
            headers={"authorization": "Bearer placeholder"},
            verify=TRUST,
            timeout=180,
        )
        if reply.is_client_error and reply.status_code != httpx.codes.TOO_MANY_REQUESTS:
            raise ModelError(f"The model API answered {reply.status_code}: {reply.text}")
        return reply.raise_for_status().json()["choices"][0]["message"]["content"] or ""
