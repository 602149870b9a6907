import runpy

import pytest

pytestmark = pytest.mark.slow

KERNEL_SOURCE = """
from bayestrees.kernels.compiler import entry_point

@entry_point
def double_value(x):
    return 2 * x
"""


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("n_bytes", [0, 60])
def test_truncated_cache_file_is_recompiled(tmp_path, monkeypatch, suffix, n_bytes):
    def count_cache_hits():
        kernel = runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["double_value"]
        assert kernel(4) == 8
        return sum(kernel.stats.cache_hits.values())

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)
    count_cache_hits()
    (cache_path,) = tmp_path.rglob(f"*.{suffix}")
    cache_path.write_bytes(cache_path.read_bytes()[:n_bytes])
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
