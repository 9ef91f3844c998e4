"""Streams that run without a break while something is done to the server, and a check of every reply.

As a script it keeps up a load from inside a stand-in machine: `steady_load.py ADDRESS MODEL FOLDER` writes
FOLDER/status.json as it goes, and checks its replies once FOLDER/stop exists.
"""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from command import Command, wait_for

from shardline.client import Client, ShardlineError

NEAR_TIE = 0.05  # in log-probability


class Server(Command):
    """`shardline serve`, once it serves."""

    def __init__(self, *arguments, port=0, **options):
        super().__init__("serve", *arguments, "--grpc-port", port, "--http-port", 0, **options)
        try:
            self.address, self.url = self.expect(r"Serving gRPC on (\S+) and HTTP on (\S+)/v1").groups()
        except BaseException:
            self.__exit__()
            raise


def model_status(client, name):
    return next(model for model in client.status()["models"] if model["name"] == name)


def pids(model):
    return [stage["pid"] for replica in model["replicas"] for stage in replica["stages"]]


def settled(client, name, check=lambda model: True):
    """The model's status, once every replica is ready and `check` holds."""

    def look():
        model = model_status(client, name)
        ready = model["phase"] == "ready" and all(r["ready"] and not r["draining"] for r in model["replicas"])
        return ready and check(model) and model

    return wait_for(look, lambda: json.dumps(client.status(), indent=1))


class Load:
    """Each stream asks its own prompt again and again, greedily."""

    def __init__(self, client, model, streams=4, tokens=24, pause=0.0):
        self.client, self.pause = client, pause
        self.prompts = [f"{index} is a number. Once upon a time," for index in range(streams)]
        self.options = {"model": model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        self.replies, self.errors, self.chunks = [], [], [0] * streams
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(index,)) for index in range(streams)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def undisturbed(self):
        with ThreadPoolExecutor(len(self.prompts)) as pool:
            return list(pool.map(lambda prompt: self.client.generate(prompt, **self.options), self.prompts))

    def await_progress(self):
        """Return once every stream has had more text."""
        before = list(self.chunks)
        moved = lambda: self.errors or all(now > then for now, then in zip(self.chunks, before, strict=True))  # noqa: E731
        wait_for(moved, lambda: "a stream has stalled")
        assert not self.errors, self.errors

    def check(self, expected):
        """Every reply is the undisturbed one, or departs from it only at near ties. Returns how many do."""
        assert not self.errors, self.errors
        assert {index for index, *_ in self.replies} == set(range(len(self.prompts)))
        departed = 0
        for index, text, tokens, _ in self.replies:
            assert len(tokens) == self.options["max_tokens"]
            if tokens == expected[index].token_ids:
                assert text == expected[index].text
                continue
            departed += 1
            whole = expected[index].prompt_token_ids + tokens
            scored = self.client.generate(whole, **self.options | {"max_tokens": 0}, prompt_logprobs=1)
            for entry in scored.prompt_logprobs[-len(tokens) :]:
                assert entry.top[0].logprob - entry.logprob < NEAR_TIE, (index, text)
        return departed

    def _run(self, index):
        while not self._stop.wait(self.pause):
            text, tokens = "", []
            try:
                for chunk in self.client.stream(self.prompts[index], **self.options):
                    text, tokens = text + chunk.text, tokens + chunk.token_ids
                    self.chunks[index] += 1
                self.replies.append((index, text, tokens, chunk.revision))
            except ShardlineError as error:
                self.errors.append(error)
                time.sleep(0.1)


def main(address, name, folder):
    with Client(address) as client:
        load = Load(client, name, streams=32, tokens=100, pause=0.5)
        expected = load.undisturbed()
        with load:
            while not (folder / "stop").exists():
                (folder / "next.json").write_text(json.dumps(client.status() | {"chunks": load.chunks}))
                (folder / "next.json").replace(folder / "status.json")
                time.sleep(0.2)
        load.check(expected)
        settled(client, name, lambda model: not any(replica["pages_held"] for replica in model["replicas"]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
