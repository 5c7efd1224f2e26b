"""Time short requests beside long one-way records, and those records alone and beside the short requests.

usage: check_fairness.py MODEL
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from peers import FULMEN, post, server

WORDS = ("order", "parcel", "late", "refund", "card", "thanks", "the", "is", "my", "was", "not", "again")
LONG_WORDS = 7900
SHORT_WORDS = 100
LONG_RECORDS = 3
LONGEST_WAIT_SECONDS = 1.3
LARGEST_SLOWDOWN = 1.2


def asking(seed: int, words: int) -> dict[str, Any]:
    record = " ".join(random.Random(seed).choices(WORDS, k=words))
    return {"state": record, "questions": {"late": {"type": "noul", "instructions": "Is something late?"}}}


def timed_post(url: str, body: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    response = post(url, body)
    return response, time.perf_counter() - started


def main() -> None:
    short = asking(0, SHORT_WORDS)
    slowdowns = []
    short_times = []
    # Without the cache, the same record can be read alone and beside the others.
    with server(FULMEN, "serve", "--model", sys.argv[1], "--cache-mib", 0) as url, ThreadPoolExecutor(1) as pool:
        short_alone = [timed_post(url, short) for _ in range(5)]
        for seed in range(1, LONG_RECORDS + 1):
            long = asking(seed, LONG_WORDS)
            alone, seconds_alone = timed_post(url, long)
            running = pool.submit(timed_post, url, long)
            while not running.done():
                response, seconds = timed_post(url, short)
                assert response["answers"] == short_alone[0][0]["answers"]
                short_times.append(seconds)
            beside, seconds_beside = running.result()
            assert beside["answers"] == alone["answers"]
            slowdowns.append(seconds_beside / seconds_alone)
            tokens = alone["usage"]["input_tokens"]
            print(f"{tokens} tokens: {seconds_alone:.1f} s alone, {seconds_beside:.1f} s beside the short requests")
    own_seconds = statistics.median(seconds for _, seconds in short_alone)
    longest_wait = max(short_times) - own_seconds
    print(f"{len(short_times)} short requests of {own_seconds:.2f} s waited for at most {longest_wait:.2f} s")
    sys.exit(longest_wait > LONGEST_WAIT_SECONDS or statistics.median(slowdowns) > LARGEST_SLOWDOWN)


if __name__ == "__main__":
    main()
