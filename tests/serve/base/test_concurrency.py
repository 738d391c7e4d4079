import threading
import time
from itertools import count

import pytest

from serve.base.concurrency import prefetch_map


def test_results_keep_their_order():
    assert list(prefetch_map(lambda i: time.sleep((9 - i) / 1000) or i, range(10), workers=3)) == list(range(10))


def test_prefetch_is_bounded_and_close_joins_threads():
    threads = threading.active_count()
    source = count()
    results = prefetch_map(str, source, workers=2, max_in_flight=4)
    assert next(results) == "0"
    time.sleep(0.1)
    results.close()
    assert next(source) <= 4
    assert threading.active_count() == threads


def test_results_before_source_error_are_delivered():
    results = prefetch_map(str, (1 // i for i in (1, 0)), workers=2)
    assert next(results) == "1"
    with pytest.raises(ZeroDivisionError):
        next(results)
