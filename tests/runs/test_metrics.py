import json

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxpriv._runs import Run
from jaxpriv._training.loop import metrics_log


def test_both_formats_forget_what_a_killed_run_logged_past_its_checkpoint(tmp_path):
    for start, steps, loss in [(0, [1, 2, 3, 4], 9.0), (2, [3], 0.5)]:
        with metrics_log(Run(tmp_path, {}), "encoder", start) as log:
            for step in steps:
                log.add(step, {"loss": loss, "rows_per_second": 100.0})
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    events = EventAccumulator(str(tmp_path / "tensorboard/encoder")).Reload()
    wanted = [(1, 9.0), (2, 9.0), (3, 0.5)]
    assert [(line["step"], line["loss"]) for line in lines] == wanted
    assert [(event.step, event.value) for event in events.Scalars("loss")] == wanted
    assert events.Scalars("rows_per_second")[-1].value == 100
