import numpy as np

from jaxpriv._training.stages import Batches


def test_hosts_share_each_batch_without_overlap_from_any_step():
    batches = Batches({"id": np.arange(100)}, rows=np.arange(20, 50), size=6, seed=0)
    whole = [batch["id"] for batch in batches.stream(0, 10)]
    assert sorted(np.concatenate(whole[:5])) == list(range(20, 50))
    shares = [[batch["id"] for batch in batches.stream(3, 10, host, 2)] for host in (0, 1)]
    np.testing.assert_array_equal(np.hstack(shares), whole[3:])
