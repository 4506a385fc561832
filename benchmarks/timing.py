import statistics
import time

WARM_UP = 3


def interleave(runs, rounds):
    """The seconds that each contender reports in each round. Noise falls on all of them alike."""
    times = {name: [] for name in runs}
    for _ in range(WARM_UP + rounds):
        for name, run in runs.items():
            time.sleep(0.01)  # Lets the last contender's processes go idle.
            times[name].append(run())
    return {name: seconds[WARM_UP:] for name, seconds in times.items()}


def medians(times):
    return {name: statistics.median(seconds) for name, seconds in times.items()}
