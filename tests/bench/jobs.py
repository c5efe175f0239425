"""Jobs for other processes to run, which must be importable to be sent there."""

import os


def take_turns(name, turns):
    for _ in range(3):
        with turns.timing():
            yield {"name": name, "process": os.getpid()}


def die_while_timing(turns):
    yield {"name": "before"}
    with turns.timing():
        os._exit(9)
