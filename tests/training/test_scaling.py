import pytest

from jaxpriv._training.devices import Hardware, scale
from jaxpriv.config import Schedule

TUNED = Schedule(10, 64, "sgd", 0.1, 0.0, warmup=0.0)


@pytest.mark.parametrize(
    ("asked", "rows", "hardware", "size", "rate"),
    [
        ("auto", 10**6, Hardware(1, True), 64, 0.1),
        ("auto", 10**6, Hardware(8, False), 64, 0.1),
        ("auto", 10**6, Hardware(3, False), 66, 0.10155),
        ("auto", 10**6, Hardware(8, True), 1024, 0.4),
        ("auto", 2048, Hardware(8, True), 256, 0.2),  # Eight batches an epoch.
        ("auto", 42, Hardware(4, True), 40, 0.1),  # The data shrinks it, and the rate stays.
        (16, 10**6, Hardware(8, True), 16, 0.05),
        (None, 10**6, Hardware(8, True), 64, 0.1),
    ],
)
def test_the_batch_and_its_learning_rate(asked, rows, hardware, size, rate):
    scaled = scale("encoder", TUNED, asked, rows, hardware)
    assert (scaled.batch_size, scaled.learning_rate) == (size, pytest.approx(rate, rel=1e-4))
    assert scaled.warmup == (0.05 if size > 64 else 0)


def test_a_grown_batch_keeps_enough_steps_unless_the_epochs_were_given():
    pod = Hardware(8, True)
    assert scale("encoder", TUNED, "auto", 16384, pod).steps(16384) == 160
    assert scale("encoder", TUNED.replace(min_steps=200), "auto", 16384, pod).steps(16384) == 1008
