"""Settles, among all hosts, which folder a run goes into and which settings it has there."""

import contextlib
import copy
import dataclasses
import glob
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from jaxpriv._distributed import hosts
from jaxpriv._io import locate, remove
from jaxpriv._models.resnet import FOR_CPUS
from jaxpriv._runs import Record, Run, differences, lock_run, saved_record
from jaxpriv._training.devices import Hardware, fit_batch
from jaxpriv.config import Config, DefenceConfig
from jaxpriv.data._decoding import digest
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._model import stored_decision

FURTHER_TEST_PEOPLE = "further_test_people"
_PROBE = ".probe"


@contextlib.contextmanager
def start_or_resume(
    out: str | Path | None,
    name: str,
    data: Record,
    config_for: Callable[[Hardware, int], Config],
    further_test_people: int,
    devices: hosts.Devices,
    names_encoder: bool,
) -> Iterator[tuple[Run, Config]]:
    """Yields a run, which the leading host alone has locked and may write to, and its settings.

    Args:
        out: By default, the folder under ``runs/`` that holds this run, or a new one there.
        name: Of the data, for such a folder.
        config_for: The settings for the hardware that the run first started on, and for its
            further test people.
        further_test_people: For a new run. One that resumes keeps those that it began with.
        names_encoder: If not, a run keeps the encoder for CPUs that it began with.
    """

    def record_after(earlier: Record | None) -> Record:
        hardware = Hardware.of(devices)._asdict() if earlier is None else earlier["hardware"]
        further = further_test_people if earlier is None else earlier.get(FURTHER_TEST_PEOPLE, 0)
        config = dataclasses.asdict(config_for(Hardware(**hardware), further))
        if earlier and not names_encoder:
            first = _with_new_settings(earlier)["config"]["encoder"]["architecture"]
            config["encoder"] |= {"architecture": first} if first in FOR_CPUS else {}
        return {"config": config, "data": data, "hardware": hardware, FURTHER_TEST_PEOPLE: further}

    def default_folder() -> str:
        for folder in sorted(Path("runs").glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}")):
            with contextlib.suppress(JaxprivError):
                earlier = saved_record(folder)
                now = earlier and {**earlier, **record_after(earlier)}
                if earlier and not any(differences(_binding(folder, earlier), now)):
                    return str(folder)
        return str(Path("runs", f"{name}-{digest([record_after(None)])[:8]}"))

    folder = locate(hosts.from_leader(default_folder) if out is None else out)
    earlier = hosts.from_leader(lambda: saved_record(folder))
    record = record_after(earlier)
    _require_same_on_all_hosts(record)
    config = Config.from_dict(record["config"])

    def binding(earlier: Record) -> Record:
        settled = _binding(folder, earlier)
        if settled["data"].get("people_known") is False:  # Saying so changes no weight.
            del settled["data"]["people_known"]
        # Nor do the spellings of titles and classes. The fingerprint covers what lies behind them.
        settled["data"].pop("feature_titles", None)
        if _sizes(settled["data"].get("targets", ())) == _sizes(data.get("targets", ())):
            settled["data"].pop("targets", None)
        return settled

    with contextlib.ExitStack() as held:
        run = Run(folder, record)
        if hosts.is_leader():
            run = held.enter_context(lock_run(folder, record, binding))
        _require_shared(run)
        _require_even_batches(config, data, len(devices), resumed=earlier is not None)
        yield run, config


def _sizes(targets: Iterable[tuple[str, Sequence[str]]]) -> list[tuple[str, int]]:
    return [(name, len(classes)) for name, classes in targets]


def is_as_saved(run: Run) -> bool:
    """Whether the folder holds a finished model under the very record that this run has."""
    saved = saved_record(run.folder) if run.has_checkpoint("model") else None
    return saved is not None and not any(differences(_with_new_settings(saved), run.record))


def _binding(folder: Path, earlier: Record) -> Record:
    """What may not change. The limits may, unless they chose a code that is in use."""
    record = copy.deepcopy(_with_new_settings(earlier))
    del record["config"]["backend"]  # It changes cost, not meaning.
    settings = record["config"]["defence"]
    if (
        not DefenceConfig(settings["kind"]).traits.is_tuned
        or not stored_decision(Run(folder, earlier)).passed
    ):
        del settings["max_leak"]
    return record


def _with_new_settings(record: Record) -> Record:
    """An earlier version's record, with the defaults of the settings that it did not have."""
    try:
        return {**record, "config": dataclasses.asdict(Config.from_dict(record["config"]))}
    except (KeyError, TypeError, AttributeError) as error:
        raise JaxprivError(
            f"The settings in the run folder are damaged, or from a later jaxpriv: {error!r}"
        ) from error


def _require_same_on_all_hosts(record: Record) -> None:
    leaders, *others = hosts.exchange(record)
    for host, other in enumerate(others, start=1):
        if found := list(differences(leaders, other)):
            raise JaxprivError(
                f"Every host needs the same settings and data, but from host 0 to host {host}, "
                f"{'; '.join(found)}."
            )


def _require_shared(run: Run) -> None:
    """Has every host look for a file of the leader's, under a name that no cache has seen."""
    probe, *others = hosts.exchange(f"{_PROBE}-{secrets.token_hex(8)}")
    if not others:
        return
    try:
        hosts.from_leader(lambda: run.write_file(probe, b"seen"))
        seen = hosts.exchange(run.read_file(probe) is not None)
    finally:
        if hosts.is_leader():
            remove(run.folder / probe)
    if not all(seen):
        raise JaxprivError(
            f"Several hosts need a shared directory as `out`, but host {seen.index(False)} does "
            "not see what host 0 writes. Use gs://BUCKET/FOLDER or a network file system."
        )


def _require_even_batches(config: Config, data: Record, devices: int, *, resumed: bool) -> None:
    schedules = [config.encoder.schedule, config.defence.schedule]
    for schedule in schedules[data["preparation"] is None :]:  # Features need no encoder.
        if resumed and (size := schedule.batch_size) % devices:
            raise JaxprivError(
                f"This run began with a batch of {size} rows, which {devices} devices cannot "
                f"share evenly. Resume it on a number of devices that divides {size}."
            )
        fit_batch(schedule, data["rows"], devices)
