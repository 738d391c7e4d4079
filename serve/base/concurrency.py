"""An ordered, multithreaded `map` with bounded prefetching."""

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    max_in_flight: int | None = None,
    interrupt: Callable[[], None] | None = None,
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order. One thread iterates `items`, and `workers` threads call `function`.

    At most `max_in_flight` items are read ahead of the caller. Closing the generator calls `interrupt`, which must
    unblock the iteration of `items`, and then joins every thread.
    """
    pending: SimpleQueue[Future[Result] | BaseException | None] = SimpleQueue()
    free_slots = threading.Semaphore(max_in_flight or 2 * workers + 1)
    stop_event = threading.Event()
    pool = ThreadPoolExecutor(workers, "lowsight-infer")

    def submit_items() -> None:
        try:
            free_slots.acquire()
            for item in items:
                pending.put(pool.submit(function, item))
                free_slots.acquire()
                if stop_event.is_set():
                    break
            pending.put(None)
        except BaseException as error:
            pending.put(error)

    producer = threading.Thread(target=submit_items, name="lowsight-read", daemon=True)
    producer.start()
    try:
        while (next_result := pending.get()) is not None:
            if isinstance(next_result, BaseException):
                raise next_result
            yield next_result.result()
            free_slots.release()
    finally:
        stop_event.set()
        free_slots.release(2)
        if interrupt:
            interrupt()
        producer.join()
        pool.shutdown(cancel_futures=True)
