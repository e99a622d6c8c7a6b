"""Keeps a run folder's report and decision true to its weights and limits."""

from typing import Any

from jaxpriv.audit import Audit
from jaxpriv.audit.files import report_files
from jaxpriv.errors import JaxprivError
from jaxpriv.notes import log
from jaxpriv.pipeline import certified
from jaxpriv.pipeline.claiming import is_as_saved
from jaxpriv.pipeline.decisions import stored_decision
from jaxpriv.release import outlook
from jaxpriv.runs.folder import AUDIT, REPORT, Run, open_run
from jaxpriv.runs.places import reaching, remove
from jaxpriv.stats.limits import Limits
from jaxpriv.training import hosts


def stop_if_hopeless(run: Run, ahead: outlook.Outlook, limits: Limits) -> None:
    """Says what to expect, and ends a run that cannot pass. Earlier work in its folder stays."""
    if not ahead.obstacles:
        for prospect in ahead.prospects if hosts.is_leader() else ():
            log.info("%s", prospect)
        return
    result = Audit(obstacles=ahead.obstacles).judged(limits)

    def record() -> None:
        if not run.has_checkpoint():
            publish(run, result, {}, False)
        elif stored_decision(open_run(run.folder)).passed is not False:
            # Status 1 would say that the folder may not be used.
            raise JaxprivError(f"{run.folder} keeps its earlier result. {' '.join(result.reasons)}")

    hosts.from_leader(record)
    result.decision.require("Stopped before training. ")


def forget_other_results(run: Run) -> None:
    """An audit of other weights or limits must not stand beside these, even for a while."""
    if not is_as_saved(run):
        run.write_record()
        with reaching(run.folder):
            for name in (AUDIT, REPORT):
                remove(run.folder / name)


def publish(run: Run, result: Audit, facts: dict[str, Any], report_images: bool) -> None:
    """The decision comes last, so that a run passes only once all else is stored."""
    if result.code is not None:
        certified.write_certificate(run, result.code)
    for name, content in report_files(result, facts, report_images).items():
        run.write_file(name, content)
    run.write_record(result.decision._asdict())
