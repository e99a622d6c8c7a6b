"""Runs the command line in real processes on the loopback address.

They are forked from one that has only imported the libraries, which saves seconds each.
"""

import multiprocessing
import os
import shlex
import socket
import sys
import tempfile
import time
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["jaxpriv.cli", "jaxpriv.pipeline._training", "jaxpriv.bench.suite"])
PATIENCE = 600


def _main(command, folder, devices, environment, log, prepare):
    os.chdir(folder)
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    import jax

    from jaxpriv import cli, config
    from jaxpriv._models import resnet
    from jaxpriv.audit import _attackers as attackers

    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXPRIV_CACHE"] + "/compiled")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_disable_most_optimizations", True)
    # A small encoder, a short defence and cheap attackers.
    attackers.network = attackers.trees = attackers.linear
    resnet._LAYOUTS["tiny"] = resnet._Layout((0,), (8,))
    quick = config.preset("quick")
    brief = quick.defence.schedule.replace(epochs=2, min_steps=0)
    config._PRESETS["quick"] = quick.replace(defence=quick.defence.replace(schedule=brief))
    if prepare is not None:
        prepare()
    sys.argv = ["jaxpriv", *shlex.split(command)]
    try:
        cli.main()
    finally:
        jax.distributed.shutdown()  # As at exit, which a forked process skips.


class Host:
    """One running ``jaxpriv COMMAND``. It first calls ``prepare``, which must be importable."""

    def __init__(self, command, folder, devices=1, environment=(), prepare=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = {"JAXPRIV_CACHE": os.environ["JAXPRIV_CACHE"], **dict(environment)}
        arguments = (command, folder, devices, environment, self._log.name, prepare)
        self.process = _FORKS.Process(target=_main, args=arguments, daemon=True)
        self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def status(self, seconds=PATIENCE):
        """The exit status. A process that outlasts its time is killed, and fails the test."""
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"Still running after {seconds} s:\n{self.output}")
        return self.process.exitcode

    def succeed(self):
        assert self.status() == 0, self.output

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_pod(commands, folder, devices=1, **options):
    """A host for each command, told of the others by flags."""
    flags = f"--coordinator 127.0.0.1:{free_port()} --hosts {len(commands)} --host-id"
    return [
        Host(f"{command} {flags} {number}", folder, devices, **options)
        for number, command in enumerate(commands)
    ]
