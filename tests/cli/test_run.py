"""`shardline run`, as a user's shell sees it."""

import contextlib
import ipaddress
import os
import pty
import re
import select
import shutil
import signal

import psutil
import pytest
from command import Command, refusal, shardline, wait_for


def test_only_the_reply_goes_to_standard_output(smollm, tmp_path):
    prompt = tmp_path / "prompt"
    prompt.write_text("What is the capital of France?")
    with prompt.open() as pipe:
        command = shardline("run", smollm, "--stages", 2, "--temperature", 0, "--max-tokens", 7, stdin=pipe)
    assert command.out == "The capital of France is Paris.\n"
    assert re.search(r"7 tokens, .*first after", command.err)


def test_it_listens_on_loopback_only_and_leaves_nothing_after_sigterm(tiny):
    # Its output is a full pipe, so the command cannot finish before the signal.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    with Command("run", tiny, "Hello", "--raw", stdout=writer) as command:

        def listeners(name=""):
            named = (each for each in command.processes() if each.name().startswith(name))
            found = (connection for each in named for connection in each.net_connections())
            return [each.laddr.ip for each in found if each.status == psutil.CONN_LISTEN]

        def loaded():
            with contextlib.suppress(psutil.NoSuchProcess):  # a short-lived helper of Ray's
                return len(listeners("ray::Stage")) > 1 and listeners()  # the stage's link opens last

        hosts = {
            ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in wait_for(loaded, lambda: command.err)
        }
        assert all(host.is_loopback for host in hosts)
        command.process.terminate()
        os.read(reader, 1 << 20)
        assert command.finish() == 128 + signal.SIGTERM
    os.close(reader)
    os.close(writer)


def test_ctrl_c_while_ray_starts_leaves_nothing(tiny):
    with Command("run", tiny, "Hello") as command:
        wait_for(lambda: len(command.processes()) > 2, lambda: command.err)
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 128 + signal.SIGINT
        assert command.out == ""


class Screen:
    def __init__(self):
        self.keyboard, self.terminal = pty.openpty()
        self._text = ""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def until(self, pattern):
        """What was shown up to the next match."""

        def shown():
            while select.select([self.keyboard], [], [], 0)[0]:
                self._text += os.read(self.keyboard, 4096).decode(errors="replace")
            return re.search(pattern, self._text)

        end = wait_for(shown, lambda: self._text).end()
        text, self._text = self._text[:end], self._text[end:]
        return text


def test_a_terminal_gets_a_chat(smollm):
    screen = Screen()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen.terminal)
    with Command("run", smollm, "--temperature", 0, "--max-context", 512, **streams) as command:
        screen.until(">>> ")
        screen.type("My name is Zebulon. Say hi.\n")
        assert "tokens/s" in screen.until(">>> ")
        screen.type('"""What is\nmy name?"""\n')
        assert "Zebulon" in screen.until(">>> ")

        screen.type("word " * 600 + "\n")
        assert re.search("error: .*512.*/clear", screen.until("afresh"))
        screen.until(">>> ")
        screen.type("/clear\n")
        screen.until(">>> ")
        screen.type("Write a very long story about my name.\n")
        screen.until(r"name\.\s+(\S+ ){3}")
        command.process.send_signal(signal.SIGINT)
        story = screen.until(">>> ")
        assert "stopped early" in story
        assert "Zebulon" not in story

        screen.type("\x04")
        assert command.finish() == 0
        assert "Traceback" not in screen.until("$")


def test_a_failed_start_gives_one_message_and_leaves_nothing(tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 5000)
    assert "model.safetensors" in refusal("run", broken, "Hello")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "the prompt is empty"),
        (["caf\udce9"], "argument 3 is not UTF-8"),
        ([], "the prompt is empty"),
        (["Hi", "--temperature", "101"], "--temperature: must be from 0 to 100"),
        (["Hi", "--max-tokens", 2**64], "--max-tokens: must be from"),
        (["Hi", "--seed", 2**64], "--seed: must be from"),
        (["Hi", "--kv", "balnced"], "--kv: must be .* did you mean balanced"),
        (["Hi", "--kv-memory", "lots"], "--kv-memory: 'lots' is not a size"),
        (["Hi", "--stages", "0"], "--stages: must be greater than or equal to 1"),
        (["Hi", "--stages", "4"], "--stages: 4 stages .* has 3"),
        (["Hi", "--kv-policy", "absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_bad_input_gives_one_message(tiny, arguments, cause):
    assert re.match(cause, refusal("run", tiny, *arguments))


def test_closed_standard_input_is_an_empty_prompt(tiny):
    assert refusal("run", tiny, preexec_fn=lambda: os.close(0)).startswith("the prompt is empty")
