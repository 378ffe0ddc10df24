"""Runs commands in a guest, through the serial port of its agent, which is layer/usr/local/bin/agent."""

import itertools
import json
import threading
from subprocess import TimeoutExpired

GONE = {"code": 255, "out": "", "err": "the guest went down before the command had ended"}


class Command:
    """A command in the guest, with as much of Popen as the tests use."""

    def __init__(self, words, text):
        self.args, self.text, self.returncode = words, text, None
        self.ended = threading.Event()

    def end(self, reply):
        output = [reply[stream].encode("latin-1") for stream in ("out", "err")]
        self.output = tuple(data.decode(errors="replace") if self.text else data for data in output)
        self.returncode = reply["code"]
        self.ended.set()

    def poll(self):
        return self.returncode

    def communicate(self, timeout):
        if not self.ended.wait(timeout):
            raise TimeoutExpired(self.args, timeout)
        return self.output


class Channel:
    """Lasts as long as one QEMU process, and so across reboots. `boots` has the id of each boot so far."""

    def __init__(self, port):
        self.port, self.boots, self.running, self.is_open = port, set(), {}, True
        self.numbers, self.lock = itertools.count(), threading.Lock()
        threading.Thread(target=self.listen, daemon=True).start()

    def start(self, words, input=b"", text=True):
        command, number = Command(words, text), next(self.numbers)
        with self.lock:
            assert self.is_open, "QEMU has ended"
            self.running[number] = command
        request = {"number": number, "words": words, "input": input.decode("latin-1")}
        self.port.sendall(f"\n{json.dumps(request)}\n".encode())
        return command

    def listen(self):
        with self.port, self.port.makefile("rb") as lines:
            try:
                for line in lines:
                    self.receive(line)
            except ConnectionResetError:
                pass  # QEMU was killed with a request unread.
            self.is_open = False
            self.give_up()

    def receive(self, line):
        try:
            message = json.loads(line)
        except ValueError:
            return  # A reboot or a power cut has cut the line short.
        if "boot" in message:
            self.give_up()
            self.boots.add(message["boot"])
        elif command := self.running.pop(message["number"], None):
            command.end(message)

    def give_up(self):
        with self.lock:
            while self.running:
                self.running.popitem()[1].end(GONE)
