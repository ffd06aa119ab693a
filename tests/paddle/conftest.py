import pytest
from filelock import FileLock
from oracle import recording


@pytest.fixture(scope="session")
def recorded(request):
    """(case, format) -> the folder in which Paddle saved and ran the case.

    The first call has Paddle record, in one process, all that the selected tests have as their `case` or `cases`.
    """
    cache, done = request.config.cache.mkdir("paddle"), set()

    def folder(case, kind):
        if not recording.interpreter(kind):
            pytest.skip(f"set {recording.INTERPRETERS[kind]}; tests/paddle/setup_oracles.sh makes that environment")
        wanted = [case]
        if kind not in done:
            done.add(kind)
            for parameters in (item.callspec.params for item in request.session.items if hasattr(item, "callspec")):
                if parameters.get("kind") == kind:
                    wanted += parameters.get("cases") or [parameters.get("case", case)]
        with FileLock(cache / "lock"):  # Another pytest worker may want the same cases.
            recording.record(wanted, kind, cache)
        return recording.folder_of(case, kind, cache)

    return folder
