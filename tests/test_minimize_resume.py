from pathlib import Path

import numpy as np
import pytest
from black_boxes import Spy, bowl, solve
from support import finish, start_python

import shbjax
from shbjax import Minimizer


@pytest.mark.parametrize("fail_at", [1, 137, 398])
def test_an_exception_loses_no_work(fail_at):
    with pytest.raises(RuntimeError, match="crashed") as caught:
        solve(spy := Spy(fail_at=fail_at))
    assert (caught.value.result.nfev, caught.value.result.success) == (fail_at, False)
    result = solve(spy, resume=caught.value.result)
    np.testing.assert_array_equal(result.x, solve().x)
    assert result.nfev == len(spy.points) == 400


def test_ctrl_c_gives_a_result_and_a_checkpoint(tmp_path):  # Qiskit 5709
    spy, path = Spy(fail_at=200, error=KeyboardInterrupt), tmp_path / "search.npz"
    part = solve(spy, checkpoint=path)
    assert (part.success, part.nfev) == (False, 200)
    assert "Interrupted" in part.message
    assert bowl(part.x) < 0.5
    np.testing.assert_array_equal(solve(spy, checkpoint=path).x, solve().x)
    assert len(spy.points) == 400


def test_a_killed_process_resumes_exactly(tmp_path):  # qiskit-aqua 677
    code = """
        import os, sys, black_boxes as t
        spy = t.Spy(lambda x: os._exit(0) if len(spy.points) > 163 else t.rough(x))
        t.solve(spy, checkpoint=sys.argv[1], checkpoint_every=0)
    """
    finish(start_python(code, path := tmp_path / "search.npz", cwd=Path(__file__).parent))
    result, whole = solve(spy := Spy(), checkpoint=path), solve()
    # 237 were left, and one more shows that this function gives the values of the other.
    assert (result.x.tolist(), result.fun, len(spy.points)) == (whole.x.tolist(), whole.fun, 238)
    saved = path.read_bytes()
    with pytest.raises(shbjax.CheckpointError, match="another problem"):
        solve(key=1, checkpoint=path)
    with pytest.raises(shbjax.CheckpointError, match="another problem"):
        Minimizer(np.ones(3), budget=400, key=0).save(path)
    assert path.read_bytes() == saved


def test_a_checkpoint_of_format_1_opens():
    minimizer = Minimizer(np.zeros(3), budget=400, key=0)
    minimizer.restore(Path(__file__).parent / "data" / "minimize-format-1.npz")
    assert (minimizer.nfev, minimizer.result().nit, len(minimizer.ask())) == (206, 20, 5)
    assert bowl(solve(resume=minimizer.result()).x) < 1e-3
