from concurrent.futures import ThreadPoolExecutor


def elsewhere(function):
    """Returns what the function gives on another thread, while this one waits."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
