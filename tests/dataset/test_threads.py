import signal
import threading

import pytest

from harness.dataset.threads import in_threads


def test_results_keep_their_order_and_a_failure_is_raised():
    assert in_threads(lambda n: n * n, range(50)) == [n * n for n in range(50)]
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda n: 1 / n, range(50))


def test_an_interrupt_waits_for_no_work_and_starts_no_more():
    release, begun = threading.Event(), []
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        in_threads(lambda _: (begun.append(threading.current_thread()), release.wait()), range(50))
    release.set()
    for thread in list(begun):
        thread.join()
    assert len(begun) <= 8 and all(thread.daemon for thread in begun)
