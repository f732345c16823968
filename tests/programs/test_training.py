"""Training, alone and under torchrun, goes as with stock."""

import json

import pytest
from helpers import ROOT, only_ours, python, sized
from train_shapes import network, train


@pytest.mark.usefixtures("unchecked_when_interpreted")
def test_a_network_trains_to_stocks_loss():
    stock = train(network(), sized(14, 100))
    with only_ours():
        ours = train(network(), len(stock))
    assert ours == pytest.approx(stock, rel=2e-3, abs=1e-5)
    assert ours[-1] < ours[0] / 4


def test_ddp_and_fsdp2_share_one_cache(tmp_path):
    ranks = sized(2, 1)

    def torchrun(*command):
        launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
        script = (ROOT / "tests" / "support" / "train_shapes.py", 2, "ddp", "fsdp2")
        arguments = (*launcher, f"--nproc-per-node={ranks}", *command, *script)
        done = python(*arguments, STRIDEWISE_CACHE_DIR=str(tmp_path))
        assert done.returncode == 0, done.stderr
        lines = [line for line in done.stdout.splitlines() if line.startswith("[")]
        return dict(map(json.loads, lines)), done.stderr

    stock, _ = torchrun()
    ours, report = torchrun("-m", "stridewise", "run", "--backend", "triton", "--report")
    assert len(ours) == ranks
    for rank, ways in stock.items():
        assert ours[rank] == {way: pytest.approx(found, rel=1e-4) for way, found in ways.items()}
    rows = [line.split() for line in report.splitlines() if " convolution_backward " in line]
    assert sum(int(row[0]) for row in rows if row[3] == "triton") == ranks * 2 * 2 * 2
    verdicts = [json.loads(path.read_text()) for path in tmp_path.glob("verdicts/*.json")]
    assert {verdict["fault"] for verdict in verdicts} == {""}
    assert "StridewiseWarning" not in report


def test_sync_batch_norm_over_two_ranks():
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    done = python(
        *launcher, "--nproc-per-node=2", ROOT / "tests" / "support" / "sync_batch_norm.py"
    )
    assert done.stdout.count("right") == 2, done.stderr[-3000:]
