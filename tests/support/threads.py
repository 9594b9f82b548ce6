"""Ranks as threads: the quick way to run a split."""

from concurrent.futures import ThreadPoolExecutor

from syncnorm.transports.threads import ThreadGroup, ThreadTransport


def collect_thread_outcomes(size, run_rank):
    """What `run_rank(rank, group)` returns or raises on each rank."""
    thread_group = ThreadGroup(size, timeout=120)

    def run(rank):
        try:
            return run_rank(rank, ThreadTransport(thread_group, rank))
        except BaseException as error:
            return error
        finally:
            thread_group.leave(rank)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def run_on_threads(size, run_rank):
    outcomes = collect_thread_outcomes(size, run_rank)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors:  # the cause, rather than the peers that lost it
        raise min(errors, key=lambda error: " lost rank" in str(error))
    return outcomes
